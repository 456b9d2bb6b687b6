//! Where the hub and its cache are. The cache is the one that Hugging Face's own libraries use.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt, fs};

/// Is told a file's name, the bytes that have arrived and, if known, its size.
pub type Progress = Arc<dyn Fn(&str, u64, Option<u64>) + Send + Sync>;

/// How models are fetched.
#[derive(Clone)]
#[non_exhaustive]
pub struct Hub {
    /// The hub's address.
    pub endpoint: String,
    /// The folder that holds `models--owner--name`.
    pub cache: PathBuf,
    /// For private and gated models.
    pub token: Option<String>,
    /// Whether only the cache may be used.
    pub offline: bool,
    /// How long to wait for the hub to say whether it has a file.
    pub timeout: Duration,
    /// How long a download may stall.
    pub download_timeout: Duration,
    /// The first wait for a busy hub that does not say how long to wait. It doubles with each retry.
    pub backoff: Duration,
    /// Follows each download.
    pub progress: Option<Progress>,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn seconds(name: &str, default: u32) -> Duration {
    let given = variable(name).and_then(|value| value.parse().ok());
    Duration::from_secs(
        given
            .filter(|&seconds| seconds > 0)
            .unwrap_or(default)
            .into(),
    )
}

impl Hub {
    /// A hub at `endpoint` with its own `cache`, whatever the environment says.
    pub fn new(endpoint: &str, cache: impl Into<PathBuf>) -> Self {
        Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: cache.into(),
            token: None,
            offline: false,
            timeout: Duration::from_secs(10),
            download_timeout: Duration::from_secs(30),
            backoff: Duration::from_secs(1),
            progress: None,
        }
    }

    /// Reads `HF_ENDPOINT`, `HF_HOME`, `HF_HUB_CACHE` (or `HUGGINGFACE_HUB_CACHE`), `HF_TOKEN` (or else
    /// the file `HF_TOKEN_PATH`, or the token of a login), `HF_HUB_OFFLINE`, `HF_HUB_ETAG_TIMEOUT`
    /// (up to a minute) and `HF_HUB_DOWNLOAD_TIMEOUT`.
    pub fn from_env() -> Self {
        let caches = variable("XDG_CACHE_HOME").map_or_else(
            || env::home_dir().unwrap_or_default().join(".cache"),
            PathBuf::from,
        );
        let home = variable("HF_HOME").map_or(caches.join("huggingface"), PathBuf::from);
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let cache = variable("HF_HUB_CACHE").or(variable("HUGGINGFACE_HUB_CACHE"));
        let cache = cache.map_or(home.join("hub"), PathBuf::from);
        let yes = |value: String| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase());
        let login = variable("HF_TOKEN_PATH").map_or(home.join("token"), PathBuf::from);
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(login).ok());
        Self {
            token: token
                .map(|token| token.trim().to_owned())
                .filter(|token| !token.is_empty()),
            offline: variable("HF_HUB_OFFLINE").is_some_and(yes),
            timeout: seconds("HF_HUB_ETAG_TIMEOUT", 10).min(Duration::from_secs(60)),
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT", 30),
            ..Self::new(&endpoint, cache)
        }
    }

    /// Whether a proxy named in the environment applies. `ureq` itself ignores `NO_PROXY`.
    pub(crate) fn uses_proxy(&self) -> bool {
        let url = ureq::get(&self.endpoint).request_url();
        let host = url.as_ref().map_or("", |url| url.host());
        let exempt = variable("NO_PROXY")
            .or(variable("no_proxy"))
            .unwrap_or_default();
        let mut exempt = exempt.split(',').chain(["localhost", "127.0.0.1", "[::1]"]);
        !exempt.any(|domain| {
            let domain = domain.trim().trim_start_matches('.');
            domain == "*" || host == domain || host.ends_with(&format!(".{domain}"))
        })
    }
}

/// Leaves the token out.
impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Hub")
            .field("endpoint", &self.endpoint)
            .field("cache", &self.cache)
            .field("offline", &self.offline)
            .finish_non_exhaustive()
    }
}
