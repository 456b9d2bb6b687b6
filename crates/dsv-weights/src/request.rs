//! One request to the hub, repeated while the hub says that it is busy.

use std::thread;
use std::time::{Duration, SystemTime};

use ureq::{RedirectAuthHeaders, Request, Response};

use crate::{Error, Hub};

const RETRIES: u32 = 5;
/// The hub counts requests in windows of five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

/// An error, and whether the hub was there to cause it.
pub(crate) struct Failure {
    pub error: Error,
    /// The hub gave no answer, broke off, or may not be asked.
    pub is_silence: bool,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let is_silence = false;
        Self { error, is_silence }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

impl Failure {
    pub fn silence(error: Error) -> Self {
        let is_silence = true;
        Self { error, is_silence }
    }
}

/// `Retry-After` holds seconds or a date.
fn retry_after(response: &Response) -> Option<Duration> {
    let value = response.header("retry-after")?;
    let until = || {
        let date = httpdate::parse_http_date(value).ok()?;
        Some(date.duration_since(SystemTime::now()).unwrap_or_default())
    };
    value.parse().map(Duration::from_secs).ok().or_else(until)
}

impl Hub {
    pub(crate) fn request(
        &self,
        method: &str,
        url: &str,
        redirects: u32,
        patience: Duration,
    ) -> Request {
        let agent = ureq::builder()
            .try_proxy_from_env(self.uses_proxy())
            .redirects(redirects)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(self.timeout.min(Duration::from_secs(30)))
            .timeout_read(patience)
            .user_agent(concat!("dsv/", env!("CARGO_PKG_VERSION")))
            .build();
        let request = agent
            .request(method, url)
            .set("Accept-Encoding", "identity");
        match &self.token {
            Some(token) => request.set("Authorization", &format!("Bearer {token}")),
            None => request,
        }
    }

    /// The answer to a request about `model`. Of the statuses that report an error, only `expected` is returned.
    pub(crate) fn send(
        &self,
        request: &Request,
        model: &str,
        expected: u16,
    ) -> Result<Response, Failure> {
        let mut retries = 0;
        loop {
            match request.clone().call() {
                Ok(response) => return Ok(response),
                Err(ureq::Error::Status(status, response)) if status == expected => {
                    return Ok(response);
                }
                Err(ureq::Error::Status(status @ (429 | 500..), response)) => {
                    let wait = retry_after(&response).unwrap_or(self.backoff * (1 << retries));
                    if retries == RETRIES || wait > LONGEST_WAIT {
                        return Err(Error::Unreachable(format!(
                            "cannot fetch {model} from {}, which is busy or failing (status \
                             {status}); try again in {} s, or name a folder that holds the model",
                            self.endpoint,
                            wait.as_secs().max(1)
                        ))
                        .into());
                    }
                    thread::sleep(wait);
                    retries += 1;
                }
                Err(error) => return Err(self.refusal(model, error)),
            }
        }
    }

    fn refusal(&self, model: &str, error: ureq::Error) -> Failure {
        match error {
            // The hub gives one answer for a model that is private and one that does not exist.
            ureq::Error::Status(status @ (401 | 403), _) => Error::Missing(format!(
                "{model} is not a folder, and {} does not give out a model of that name (status \
                 {status}); check the name, or set HF_TOKEN if the model is private or gated",
                self.endpoint
            ))
            .into(),
            ureq::Error::Status(status, _) => {
                self.unreachable(model, &format!("status {status}")).into()
            }
            // The library's message would quote the token.
            error if error.kind() == ureq::ErrorKind::BadHeader => self
                .unreachable(model, "a header is malformed, perhaps because of HF_TOKEN")
                .into(),
            ureq::Error::Transport(error) => {
                let cause = std::error::Error::source(&error).map(ToString::to_string);
                Failure::silence(
                    self.unreachable(model, &cause.unwrap_or(error.kind().to_string())),
                )
            }
        }
    }

    pub(crate) fn unreachable(&self, model: &str, cause: &str) -> Error {
        Error::Unreachable(format!(
            "cannot fetch {model} from {} ({cause}); check the connection and HF_ENDPOINT, or name a \
             folder that holds the model",
            self.endpoint
        ))
    }
}
