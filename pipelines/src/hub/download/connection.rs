//! How a host is reached: through which proxy, and trusting which certificates.

use std::sync::Arc;

use percent_encoding::percent_decode_str;
use rustls::{ClientConfig, RootCertStore};
use ureq::Proxy;
use url::Url;

use super::failure::Failure;
use crate::hub::settings::Settings;

/// Trusts the certificates of `SSL_CERT_FILE`, or else the system's. It is none if there are none.
pub(super) fn tls_config(settings: &Settings) -> Result<Option<Arc<ClientConfig>>, Failure> {
    let found = match &settings.certificate_file {
        Some(file) => rustls_native_certs::load_certs_from_paths(Some(file), None),
        None => rustls_native_certs::load_native_certs(),
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(found.certs);
    if roots.is_empty() {
        return Ok(None);
    }
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, but builds far sooner than the other")]
    let provider = rustls::crypto::ring::default_provider();
    let builder = ClientConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()
        .map_err(|error| Failure::lasting(format!("TLS cannot be set up: {error}")))?;
    Ok(Some(Arc::new(builder.with_root_certificates(roots).with_no_client_auth())))
}

/// The proxy for this URL, if it has one. An error does not quote its address, which may hold a password.
pub(super) fn proxy_for(url: &Url, settings: &Settings) -> Result<Option<Proxy>, Failure> {
    let (address, variable) = match url.scheme() {
        "https" => (&settings.https_proxy, "HTTPS_PROXY"),
        _ => (&settings.http_proxy, "HTTP_PROXY"),
    };
    let Some(address) = address else {
        return Ok(None);
    };
    if settings.no_proxy.split(',').any(|entry| covers(entry, url)) {
        return Ok(None);
    }
    let is_http = address.starts_with("http://") || !address.contains("://");
    match Proxy::new(percent_decode_str(address).decode_utf8_lossy()) {
        Ok(proxy) if is_http => Ok(Some(proxy)),
        _ => Err(Failure::lasting(format!(
            "{variable} or ALL_PROXY is no proxy of the form `http://host:port`"
        ))),
    }
}

/// Whether an entry of `NO_PROXY` is `*`, the URL's host or a domain above it, with the URL's port or none.
fn covers(entry: &str, url: &Url) -> bool {
    let entry = entry.trim().to_lowercase();
    if entry == "*" {
        return true;
    }
    let port = format!(":{}", url.port_or_known_default().unwrap_or_default());
    let domain = entry.strip_suffix(&port).unwrap_or(&entry).trim_start_matches(['*', '.']);
    let host = url.host_str().unwrap_or_default();
    !domain.is_empty() && (host == domain || host.ends_with(&format!(".{domain}")))
}
