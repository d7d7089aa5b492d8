//! The environment variables.

use std::path::Path;
use std::time::Duration;

use super::machine::{settings, write};

#[test]
fn the_most_specific_variable_places_the_cache() {
    let variables = [("HF_HUB_CACHE", "~/a"), ("HF_HOME", "/b"), ("XDG_CACHE_HOME", "/c"), ("HF_TOKEN", "")];
    let expected = ["/user/a", "/b/hub", "/c/huggingface/hub", "/user/.cache/huggingface/hub"];
    for (first, expected) in expected.into_iter().enumerate() {
        assert_eq!(settings(&variables[first..], Path::new("/user")).cache, Path::new(expected));
    }
    assert_eq!(
        settings(&[("HF_HUB_CACHE", ""), ("HF_HOME", "/b")], Path::new("/user")).cache,
        Path::new("/b/hub")
    );
}

#[test]
fn the_token_comes_from_the_variable_and_else_from_the_file() {
    let home = tempfile::tempdir().unwrap();
    let token = |variables| settings(variables, home.path()).token;
    assert_eq!(token(&[]), None);
    write(&home.path().join(".cache/huggingface/token"), "of-file\n");
    write(&home.path().join("other/token"), "of-other");
    assert_eq!(token(&[("HF_TOKEN", "")]).unwrap(), "of-file");
    assert_eq!(token(&[("HF_TOKEN", "of-variable\r\n")]).unwrap(), "of-variable");
    assert_eq!(token(&[("HF_HOME", "~/other")]).unwrap(), "of-other");
    assert_eq!(token(&[("HF_TOKEN_PATH", "~/other/token")]).unwrap(), "of-other");
    assert_eq!(token(&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]), None);
}

#[test]
fn a_timeout_is_positive_and_finite() {
    let home = tempfile::tempdir().unwrap();
    for (value, seconds) in
        [("300", 300), ("0", 10), ("-1", 10), ("soon", 10), ("NaN", 10), ("1e99", 31_536_000)]
    {
        let settings =
            settings(&[("HF_HUB_DOWNLOAD_TIMEOUT", value), ("HF_HUB_ETAG_TIMEOUT", value)], home.path());
        assert_eq!([settings.download_timeout, settings.metadata_timeout], [Duration::from_secs(seconds); 2]);
    }
}
