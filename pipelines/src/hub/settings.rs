//! The environment variables of `huggingface_hub`, with the same meanings and defaults.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// Where the cache and the Hub are. It has no `Debug`, which would show the token.
#[derive(Clone)]
#[cfg_attr(not(feature = "hub"), allow(dead_code, reason = "only a download uses all of it"))]
pub(super) struct Settings {
    pub(super) cache: PathBuf,
    /// The variable that forbids the network, if one does.
    pub(super) offline_by: Option<&'static str>,
    /// A URL without a last slash.
    pub(super) endpoint: String,
    pub(super) token: Option<String>,
    /// How long the Hub may be silent when asked what it has.
    pub(super) metadata_timeout: Duration,
    /// How long the Hub may be silent during a download.
    pub(super) download_timeout: Duration,
    /// The pause before the first retry. Each later one is twice as long.
    pub(super) first_pause: Duration,
    /// The certificates to trust in place of the system's.
    pub(super) certificate_file: Option<PathBuf>,
    pub(super) http_proxy: Option<String>,
    pub(super) https_proxy: Option<String>,
    /// The hosts that are reached without a proxy, between commas.
    pub(super) no_proxy: String,
}

impl Settings {
    pub(super) fn from_environment() -> Self {
        let home = std::env::home_dir().unwrap_or_default();
        Self::from_variables(&|name| std::env::var_os(name), &home)
    }

    /// An empty variable counts as not set.
    pub(super) fn from_variables(variable: &dyn Fn(&str) -> Option<OsString>, home: &Path) -> Self {
        let text = |name: &str| non_blank(&variable(name)?.to_string_lossy());
        let path = |name: &str| {
            let path = PathBuf::from(variable(name).filter(|value| !value.is_empty())?);
            match path.strip_prefix("~") {
                Ok(below_home) => Some(home.join(below_home)),
                Err(_) => Some(path),
            }
        };
        let is_true = |name: &str| {
            text(name).is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
        };
        let in_either_case = |name: &str| text(name).or_else(|| text(&name.to_uppercase()));
        let timeout = |name: &str| text(name).and_then(|value| seconds(&value)).unwrap_or(DEFAULT_TIMEOUT);

        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| home.join(".cache"));
        let hf_home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let cache = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        let token_file = path("HF_TOKEN_PATH").unwrap_or_else(|| hf_home.join("token"));
        let token = text("HF_TOKEN")
            .or_else(|| text("HUGGING_FACE_HUB_TOKEN"))
            .or_else(|| non_blank(&std::fs::read_to_string(token_file).ok()?));
        Self {
            cache: cache.unwrap_or_else(|| hf_home.join("hub")),
            offline_by: ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter().find(|name| is_true(name)),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: token.filter(|_| !is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            metadata_timeout: timeout("HF_HUB_ETAG_TIMEOUT"),
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
            first_pause: Duration::from_millis(500),
            certificate_file: path("SSL_CERT_FILE"),
            http_proxy: in_either_case("http_proxy").or_else(|| in_either_case("all_proxy")),
            https_proxy: in_either_case("https_proxy").or_else(|| in_either_case("all_proxy")),
            no_proxy: in_either_case("no_proxy").unwrap_or_default(),
        }
    }
}

fn non_blank(text: &str) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// A positive time. People write huge numbers to mean "never", and those would overflow a deadline.
fn seconds(text: &str) -> Option<Duration> {
    const YEAR: f64 = 365.0 * 24.0 * 3600.0;
    let seconds: f64 = text.parse().ok()?;
    (seconds > 0.0).then(|| Duration::from_secs_f64(seconds.clamp(0.001, YEAR)))
}
