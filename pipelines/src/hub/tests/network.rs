//! The token, redirects, certificates and proxies.

use super::downloads::assert_holds;
use super::machine::{UNET, assert_mentions, model, write};
use super::server::{ALWAYS, Server, status};
use crate::hub::Repository;

const TOKEN: &str = "hf_secret";

fn secure(server: &Server) -> String {
    server.url.replace("http:", "https:")
}

#[test]
fn the_token_goes_only_to_the_endpoint() {
    for lists_only_names in [false, true] {
        let [hub, storage] = [Server::new(model()), Server::new(model())];
        hub.state().storage = Some(storage.url.clone());
        hub.state().lists_only_names = lists_only_names;
        hub.fail(UNET, 1, status("503 Service Unavailable"));
        assert_holds(&hub.machine(&[("HF_TOKEN", TOKEN)]).fetch_all().unwrap(), &model());
        let bearer = format!("Bearer {TOKEN}");
        assert!(hub.state().requests.iter().all(|request| request.headers["authorization"] == bearer));
        assert_eq!(storage.state().requests.len(), 2);
        assert!(
            storage.state().requests.iter().all(|request| !request.headers.contains_key("authorization"))
        );
    }
}

#[test]
fn the_files_of_a_renamed_repository_are_asked_for_with_the_token() {
    let server = Server::new(model());
    let moved = "307 Temporary Redirect\r\nlocation: /api/models/owner/name/revision/main?blobs=true";
    server.fail("owner/old", 1, status(moved));
    let machine = server.machine(&[("HF_TOKEN", TOKEN)]);
    assert_holds(&machine.fetch(&Repository::new("owner/old").unwrap(), true).unwrap(), &model());
    assert!(server.gets("/api/models/owner/name")[0].headers.contains_key("authorization"));
    assert!(server.gets(UNET)[0].headers.contains_key("authorization"));
}

#[test]
fn no_message_has_the_token_or_a_password() {
    let server = Server::new(model());
    server.fail("/api/", 1, status(&format!("500 \x1b[2J\r\nx-error-message: Bearer {TOKEN}")));
    server.fail("/api/", 1, status(&format!("401 Unauthorized\r\nx-error-message: {TOKEN} has expired")));
    let endpoint = server.url.replace("//", "//user:secret@");
    let machine = server.machine(&[("HF_TOKEN", TOKEN), ("HF_ENDPOINT", &endpoint)]);
    let mut said = machine.fetch_all().unwrap_err() + &machine.told();
    said += &server.machine(&[("HF_TOKEN", "hf_secret\nsecret")]).fetch_all().unwrap_err();
    assert_mentions(&said, &["500", "[token] has expired", "is valid", "not one word"]);
    assert!(!said.contains("secret") && !said.contains('\x1b'), "{said}");
}

#[test]
fn redirects_neither_circle_nor_drop_https() {
    let server = Server::new(model());
    server.fail("/api/", 1, status(&format!("302 Found\r\nlocation: {}/plain", server.url)));
    let refusal = server.machine(&[("HF_ENDPOINT", &secure(&server))]).fetch_all().unwrap_err();
    assert_mentions(&refusal, &["without HTTPS"]);
    server.fail("/api/", ALWAYS, status("302 Found\r\nlocation: /api/"));
    assert_mentions(&server.machine(&[]).fetch_all().unwrap_err(), &["10 redirects"]);
}

#[test]
fn https_trusts_only_the_named_certificates() {
    let server = Server::new(model());
    let machine = server.machine(&[("HF_ENDPOINT", &secure(&server))]);
    assert_holds(&machine.fetch_all().unwrap(), &model());
    for (trusted, reason) in [(include_str!("other.pem"), "is not trusted"), ("", "no certificates")] {
        let machine = server.machine(&[("HF_ENDPOINT", &secure(&server))]);
        write(&machine.home.path().join("trusted.pem"), trusted);
        assert_mentions(&machine.fetch_all().unwrap_err(), &[reason, "SSL_CERT_FILE"]);
    }
}

#[test]
fn a_proxy_is_used_unless_the_host_is_exempt() {
    let [hub, proxy] = [Server::new(model()), Server::new(model())];
    let endpoint = secure(&hub);
    let address = proxy.url.replace("//", "//user:a%40b@");
    let variables =
        [("HF_ENDPOINT", endpoint.as_str()), ("HTTPS_PROXY", &address), ("no_proxy", "a.test, 127.0.0.1")];
    assert_holds(&hub.machine(&variables).fetch_all().unwrap(), &model());
    assert!(proxy.state().requests.is_empty());

    hub.state().requests.clear();
    assert_holds(&hub.machine(&variables[..2]).fetch_all().unwrap(), &model());
    assert!(hub.state().requests.is_empty());
    let tunnel = proxy.state().requests[0].clone();
    assert_eq!(format!("https://{}", tunnel.target), endpoint);
    // That is `user:a@b` in base 64.
    assert_mentions(&tunnel.headers["proxy-authorization"], &["dXNlcjphQGI="]);

    let socks = proxy.url.replace("http:", "socks5:");
    assert_mentions(&hub.machine(&[("ALL_PROXY", &socks)]).fetch_all().unwrap_err(), &["ALL_PROXY"]);
}
