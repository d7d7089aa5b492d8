//! Requests to the Hub: the token, redirects, timeouts and retries.

use std::error::Error as _;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use rustls::ClientConfig;
use ureq::{AgentBuilder, OrAnyStatus, Response};
use url::Url;

use super::connection::{proxy_for, tls_config};
use super::failure::{Failure, Kind};
use crate::hub::progress::Progress;
use crate::hub::settings::Settings;

const TRIES: u32 = 5;
/// If the server asks for a longer pause, the user would rather know.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const MOST_REDIRECTS: u32 = 10;
const LONGEST_REASON: usize = 1000;

/// What a request asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ask {
    Listing,
    /// A file's ETag and size. The Hub gives those of a large file in its redirect, which is then not followed.
    Headers,
    /// A file's contents, from this byte on.
    Contents {
        from: u64,
    },
}

pub(super) struct Client<'a> {
    settings: &'a Settings,
    tls: Option<Arc<ClientConfig>>,
    pub(super) tell: &'a dyn Fn(Progress<'_>),
}

impl<'a> Client<'a> {
    pub(super) fn new(settings: &'a Settings, tell: &'a dyn Fn(Progress<'_>)) -> Result<Self, Failure> {
        let is_visible = |token: &String| token.chars().all(|letter| letter.is_ascii_graphic());
        if !settings.token.iter().all(is_visible) {
            return Err(Failure::lasting(
                "the token in HF_TOKEN or in the token file is not one word of ASCII",
            ));
        }
        Ok(Self { settings, tls: tls_config(settings)?, tell })
    }

    /// Asks for a `path` below the endpoint, and follows redirects. A status that reports an error is a failure.
    pub(super) fn send(&self, path: &str, ask: Ask) -> Result<Response, Failure> {
        let is_web = |url: &Url| ["http", "https"].contains(&url.scheme());
        let Some(mut url) = Url::parse(&format!("{}/{path}", self.settings.endpoint)).ok().filter(is_web)
        else {
            return Err(Failure::lasting("HF_ENDPOINT is no URL such as `https://huggingface.co`"));
        };
        let (endpoint, mut token) = (url.origin(), self.settings.token.as_deref());
        for _ in 0..=MOST_REDIRECTS {
            token = token.filter(|_| url.origin() == endpoint);
            let response = self.send_once(&url, ask, token)?;
            if response.status() >= 400 {
                return Err(self.refused(&response));
            }
            let describes_file = response.has("x-linked-etag") && response.has("x-linked-size");
            if response.status() < 300 || (ask == Ask::Headers && describes_file) {
                return Ok(response);
            }
            let next = response.header("location").and_then(|location| url.join(location).ok());
            let is_as_safe = |next: &Url| next.scheme() == "https" || next.scheme() == url.scheme();
            let Some(next) = next.filter(is_as_safe) else {
                let host = host_of(url.as_str());
                return Err(Failure::lasting(format!(
                    "{host} redirects to no address, or to one without HTTPS"
                )));
            };
            url = next;
        }
        Err(Failure::lasting(format!("there are more than {MOST_REDIRECTS} redirects")))
    }

    fn send_once(&self, url: &Url, ask: Ask, token: Option<&str>) -> Result<Response, Failure> {
        // An agent for each request, since proxies and timeouts belong to the agent.
        let (timeout, _) = self.timeout(ask);
        let mut agent = AgentBuilder::new()
            .user_agent(concat!("gradzoo/", env!("CARGO_PKG_VERSION")))
            .redirects(0)
            .timeout_connect(timeout)
            .timeout_read(timeout)
            .timeout_write(timeout);
        if url.scheme() == "https" {
            let Some(tls) = &self.tls else {
                let advice = "install the system's, or set SSL_CERT_FILE to a PEM file";
                return Err(Failure::lasting(format!("there are no certificates to trust; {advice}")));
            };
            agent = agent.tls_config(Arc::clone(tls));
        }
        let mut host = host_of(url.as_str());
        if let Some(proxy) = proxy_for(url, self.settings)? {
            agent = agent.proxy(proxy);
            host = format!("{host} or the proxy");
        }

        let method = if ask == Ask::Headers { "HEAD" } else { "GET" };
        let mut request = agent.build().request_url(method, url).set("accept-encoding", "identity");
        if let Some(token) = token {
            request = request.set("authorization", &format!("Bearer {token}"));
        }
        if let Ask::Contents { from: from @ 1.. } = ask {
            request = request.set("range", &format!("bytes={from}-"));
        }
        request.call().or_any_status().map_err(|error| {
            // The error's own text has the URL, which may hold a password or a signature.
            match error.source().and_then(|cause| cause.downcast_ref()) {
                Some(cause) => self.broken(&host, cause, ask),
                None => Failure::no_answer(format!("the request to {host} failed: {}", error.kind())),
            }
        })
    }

    /// Runs `attempt` until it succeeds, fails for good, or has had its tries.
    pub(super) fn retry<T>(&self, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
        let mut tries = 0;
        loop {
            tries += 1;
            let failure = match attempt() {
                Ok(value) => return Ok(value),
                Err(failure) => failure,
            };
            let pause = match failure.kind {
                Kind::Lasting => return Err(failure),
                Kind::Passing { retry_after: Some(pause) } => pause,
                Kind::Passing { retry_after: None } | Kind::NoAnswer => {
                    self.settings.first_pause * 2u32.pow(tries - 1)
                }
            };
            let (reason, seconds) = (failure.reason, pause.as_secs_f32());
            if pause > LONGEST_PAUSE {
                return Err(Failure::lasting(format!("{reason}; try again in {seconds} s")));
            }
            if tries == TRIES {
                return Err(Failure::lasting(format!("{reason} (tried {TRIES} times)")));
            }
            let note = format!("{reason}; trying again in {seconds} s");
            (self.tell)(Progress::Note(&fit_to_show(&note, self.settings)));
            std::thread::sleep(pause);
        }
    }

    /// The failure of a request that got no whole answer.
    pub(super) fn broken(&self, host: &str, error: &io::Error, ask: Ask) -> Failure {
        match error.kind() {
            ErrorKind::TimedOut | ErrorKind::WouldBlock => {
                let (timeout, variable) = self.timeout(ask);
                let seconds = timeout.as_secs_f32();
                Failure::no_answer(format!(
                    "{host} timed out, silent for {seconds} s; {variable} sets that limit"
                ))
            }
            ErrorKind::UnexpectedEof
            | ErrorKind::ConnectionReset
            | ErrorKind::ConnectionAborted
            | ErrorKind::BrokenPipe => Failure::passing(format!("the connection to {host} was cut")),
            _ if is_about_certificate(error) => Failure::lasting(format!(
                "{host} is not trusted: {error}; SSL_CERT_FILE names the certificates to trust"
            )),
            _ => Failure::no_answer(format!("{host} cannot be reached: {error}")),
        }
    }

    /// The failure of a request that was answered with an error.
    fn refused(&self, response: &Response) -> Failure {
        let (host, status) = (host_of(response.get_url()), response.status());
        let mut reason = format!("{host} answered {status} {}", response.status_text()).trim_end().to_owned();
        if let Some(message) = response.header("x-error-message") {
            reason = format!("{reason} ({message})");
        }
        match status {
            // The Hub also answers so for a name that does not exist, to keep private ones secret.
            401 | 403 => {
                let advice = match self.settings.token {
                    Some(_) => {
                        "check that the token in HF_TOKEN or from `hf auth login` is valid and has access"
                    }
                    None => "set HF_TOKEN or run `hf auth login`",
                };
                Failure::lasting(format!(
                    "{reason}; if the name is right, the model is gated or private: accept its terms, and {advice}"
                ))
            }
            404 => Failure::lasting(format!("{reason}; check the name and the revision")),
            408 | 429 | 500.. => {
                Failure { reason, kind: Kind::Passing { retry_after: retry_after(response) } }
            }
            _ => Failure::lasting(reason),
        }
    }

    /// How long the server may be silent, and the variable that says so.
    fn timeout(&self, ask: Ask) -> (Duration, &'static str) {
        match ask {
            Ask::Contents { .. } => (self.settings.download_timeout, "HF_HUB_DOWNLOAD_TIMEOUT"),
            Ask::Listing | Ask::Headers => (self.settings.metadata_timeout, "HF_HUB_ETAG_TIMEOUT"),
        }
    }
}

/// The part of a URL that messages show.
pub(super) fn host_of(url: &str) -> String {
    let url = Url::parse(url).ok();
    url.as_ref().and_then(Url::host_str).unwrap_or("the server").to_owned()
}

/// Makes a text that quotes the server safe to show: without the token or control characters, and short.
pub(super) fn fit_to_show(text: &str, settings: &Settings) -> String {
    let text = match &settings.token {
        Some(token) => text.replace(token, "[token]"),
        None => text.to_owned(),
    };
    let mut shown = String::new();
    for letter in text.chars().take(LONGEST_REASON) {
        if letter.is_control() {
            shown.extend(letter.escape_default());
        } else {
            shown.push(letter);
        }
    }
    shown
}

fn is_about_certificate(error: &io::Error) -> bool {
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
    matches!(cause, Some(rustls::Error::InvalidCertificate(_)))
}

/// The pause that `Retry-After` asks for, or the Hub's own `RateLimit: "api";r=0;t=55`.
fn retry_after(response: &Response) -> Option<Duration> {
    let seconds = match response.header("retry-after") {
        Some(seconds) => seconds,
        None if response.status() == 429 => {
            response.header("ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t="))?
        }
        None => return None,
    };
    seconds.trim().parse().ok().map(Duration::from_secs)
}
