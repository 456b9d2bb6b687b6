//! Brings one file from the hub into the cache.
//!
//! `hf-hub` gives the cache's layout but not the requests. Its client waits for ever on a silent
//! server, gives up after five seconds when another process is fetching the same file, and looks for
//! the commit in the answer to a GET, where some mirrors send it only for a HEAD.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use hf_hub::{Cache, Repo};
use ureq::{RedirectAuthHeaders, Request};

use crate::{Error, Hub};

const MAX_REDIRECTS: u32 = 5;
/// Each attempt at a file goes on from where the one before broke off.
const ATTEMPTS: usize = 4;

pub(crate) struct Download<'a> {
    pub hub: &'a Hub,
    pub model: &'a str,
    pub file: &'a str,
}

impl Download<'_> {
    /// The file's path in the cache, or `None` if the model has no such file.
    pub fn run(&self) -> Result<Option<PathBuf>, Error> {
        let Some(commit) = self.commit()? else {
            return Ok(None);
        };
        let path = self
            .folder()
            .join("snapshots")
            .join(&commit)
            .join(self.file);
        let blobs = self.folder().join("blobs");
        for folder in [&blobs, path.parent().unwrap_or(&blobs)] {
            fs::create_dir_all(folder).map_err(Error::io(folder))?;
        }
        let stem = blake3::hash(format!("{commit}/{}", self.file).as_bytes()).to_hex();
        let [lock, part] = ["lock", "part"].map(|ending| blobs.join(format!("{stem}.{ending}")));
        let held = File::create(&lock).map_err(Error::io(&lock))?;
        held.lock().map_err(Error::io(&lock))?;
        if !path.exists() {
            let mut outcome = self.transfer(&commit, &part);
            for _ in 1..ATTEMPTS {
                if matches!(outcome, Err(Error::Unreachable(_))) {
                    outcome = self.transfer(&commit, &part);
                }
            }
            outcome?;
            fs::rename(&part, &path).map_err(Error::io(&path))?;
        }
        if self.pinned().is_none() {
            let cache = Cache::new(self.hub.cache.clone()).model(self.model.to_owned());
            cache
                .create_ref(&commit)
                .map_err(Error::io(&self.folder()))?;
        }
        Ok(Some(path))
    }

    /// The commit that holds the file, or `None` if there is no such file.
    pub fn commit(&self) -> Result<Option<String>, Error> {
        if self.hub.offline {
            return Err(Error::Unreachable(format!(
                "{} is not a folder, its {} is not in {}, and HF_HUB_OFFLINE forbids a download",
                self.model,
                self.file,
                self.hub.cache.display()
            )));
        }
        let mut url = self.url(&self.pinned().unwrap_or("main".into()));
        for _ in 0..MAX_REDIRECTS {
            let response = match self.request("HEAD", &url, 0, self.hub.timeout).call() {
                Err(ureq::Error::Status(404, _)) => return Ok(None),
                answer => answer.map_err(|error| self.refusal(error))?,
            };
            match (
                response.header("x-repo-commit"),
                response.header("location"),
            ) {
                (Some(commit), _) if is_commit(commit) => return Ok(Some(commit.to_owned())),
                // The hub redirects the old name of a model that was renamed.
                (None, Some(path)) if path.starts_with('/') => {
                    let origin: Vec<_> = url.split('/').take(3).collect();
                    url = origin.join("/") + path;
                }
                _ => break,
            }
        }
        Err(self.unreachable("it does not answer as a model hub"))
    }

    fn folder(&self) -> PathBuf {
        self.hub
            .cache
            .join(Repo::model(self.model.to_owned()).folder_name())
    }

    /// The commit of the files fetched so far. Later ones come from it too, so that they belong together.
    fn pinned(&self) -> Option<String> {
        let commit = fs::read_to_string(self.folder().join("refs/main")).ok();
        commit.filter(|commit| is_commit(commit))
    }

    fn url(&self, revision: &str) -> String {
        format!(
            "{}/{}/resolve/{revision}/{}",
            self.hub.endpoint, self.model, self.file
        )
    }

    fn request(&self, method: &str, url: &str, redirects: u32, patience: Duration) -> Request {
        let agent = ureq::builder()
            .try_proxy_from_env(self.hub.uses_proxy())
            .redirects(redirects)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(self.hub.timeout.min(Duration::from_secs(30)))
            .timeout_read(patience)
            .user_agent(concat!("dsv/", env!("CARGO_PKG_VERSION")))
            .build();
        let request = agent
            .request(method, url)
            .set("Accept-Encoding", "identity");
        match &self.hub.token {
            Some(token) => request.set("Authorization", &format!("Bearer {token}")),
            None => request,
        }
    }

    /// Appends the rest of the file to `part`.
    fn transfer(&self, commit: &str, part: &Path) -> Result<(), Error> {
        let failed = Error::io(part);
        let mut file = File::options()
            .create(true)
            .append(true)
            .open(part)
            .map_err(&failed)?;
        let mut done = file.metadata().map_err(&failed)?.len();
        let mut request = self.request(
            "GET",
            &self.url(commit),
            MAX_REDIRECTS,
            self.hub.download_timeout,
        );
        if done > 0 {
            request = request.set("Range", &format!("bytes={done}-"));
        }
        let response = match request.call() {
            // The partial file is complete: the last download stopped just before renaming it.
            Err(ureq::Error::Status(416, _)) if done > 0 => return Ok(()),
            answer => answer.map_err(|error| self.refusal(error))?,
        };
        if response.status() != 206 {
            file.set_len(0).map_err(&failed)?;
            done = 0;
        }
        let rest = response
            .header("content-length")
            .and_then(|length| length.parse().ok());
        let size = rest.map(|rest| done.saturating_add(rest));
        let (mut body, mut buffer) = (response.into_reader(), vec![0; 1 << 20]);
        loop {
            let count = body.read(&mut buffer).map_err(|error| {
                self.unreachable(&format!(
                    "{} broke off after {done} bytes: {error}",
                    self.file
                ))
            })?;
            if count == 0 {
                return file.sync_all().map_err(&failed);
            }
            file.write_all(&buffer[..count]).map_err(&failed)?;
            done += count as u64;
            if let Some(progress) = &self.hub.progress {
                progress(self.file, done, size);
            }
        }
    }

    fn refusal(&self, error: ureq::Error) -> Error {
        match error {
            // The hub gives one answer for a model that is private and one that does not exist.
            ureq::Error::Status(status @ (401 | 403), _) => Error::Missing(format!(
                "{} is not a folder, and {} does not give out a model of that name (status \
                 {status}); check the name, or set HF_TOKEN if the model is private or gated",
                self.model, self.hub.endpoint
            )),
            ureq::Error::Status(status, _) => self.unreachable(&format!("status {status}")),
            // The library's message would quote the token.
            error if error.kind() == ureq::ErrorKind::BadHeader => {
                self.unreachable("a header is malformed, perhaps because of HF_TOKEN")
            }
            ureq::Error::Transport(error) => {
                let cause = std::error::Error::source(&error).map(ToString::to_string);
                self.unreachable(&cause.unwrap_or(error.kind().to_string()))
            }
        }
    }

    fn unreachable(&self, cause: &str) -> Error {
        Error::Unreachable(format!(
            "cannot fetch {} from {} ({cause}); check the connection and HF_ENDPOINT, or name a \
             folder that holds the model",
            self.model, self.hub.endpoint
        ))
    }
}

/// A commit becomes a folder's name, so it may hold nothing but hexadecimal digits.
fn is_commit(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
