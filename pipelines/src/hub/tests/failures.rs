//! Downloads from a Hub that fails, and onto a disk that does.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;

use super::downloads::{assert_holds, update};
use super::machine::{FIRST, Machine, SECOND, UNET, assert_mentions, files, model, repository, write};
use super::server::{ALWAYS, Fault, Server, etag, status};

fn partial_unet(machine: &Machine) -> PathBuf {
    machine.cached(&format!("blobs/{}.incomplete", etag(UNET, &model()[UNET])))
}

#[test]
fn a_passing_fault_ends_in_a_whole_snapshot() {
    let faults = [
        (Fault::Cut, "was cut"),
        (Fault::Stall, "timed out"),
        (status("429 Too Many Requests\r\nretry-after: 0"), "429 Too Many Requests; trying again in 0 s"),
        (status("503 Service Unavailable"), "503"),
    ];
    for (fault, reason) in faults {
        for part in [UNET, "/api/"] {
            let server = Server::new(model());
            server.fail(part, 1, fault.clone());
            let mut machine = server.machine(&[]);
            if matches!(fault, Fault::Stall) {
                machine.settings.download_timeout = Duration::from_millis(400);
                machine.settings.metadata_timeout = Duration::from_millis(400);
            }
            assert_holds(&machine.fetch_all().unwrap(), &model());
            assert_mentions(&machine.told(), &[reason]);
        }
    }
}

#[test]
fn a_lasting_fault_keeps_its_reason_and_the_old_snapshot() {
    let size = update()[UNET].len();
    let faults: [(Fault, &[&str]); 10] = [
        (Fault::Cut, &["was cut", "tried 5 times"]),
        (Fault::Stall, &["timed out", "HF_HUB_DOWNLOAD_TIMEOUT"]),
        (status("429 Too Many Requests"), &["429", "tried 5 times"]),
        (status("429 Too Many Requests\r\nretry-after: 3600"), &["429", "try again in 3600 s"]),
        (status("429 Too Many Requests\r\nratelimit: \"api\";r=0;t=200"), &["429", "try again in 200 s"]),
        (status("401 Unauthorized"), &["401", "gated", "HF_TOKEN"]),
        (
            status("403 Forbidden\r\nx-error-message: Awaiting review"),
            &["403", "Awaiting review", "HF_TOKEN"],
        ),
        (status("404 Not Found"), &["404"]),
        (Fault::Body("x".repeat(size)), &["its hash is"]),
        (Fault::Body("x".repeat(size + 1)), &["1601 bytes, not 1600"]),
    ];
    for (fault, reason) in faults {
        let server = Server::new(model());
        let [mut old, mut fresh] = [server.machine(&[]), server.machine(&[])];
        old.fetch_all().unwrap();
        server.push(SECOND, update());
        fresh.fetch(&repository(), false).unwrap();
        let usual = old.settings.download_timeout;
        if matches!(fault, Fault::Stall) {
            old.settings.download_timeout = Duration::from_millis(50);
            fresh.settings.download_timeout = Duration::from_millis(50);
        }
        server.fail(UNET, ALWAYS, fault);

        // The configs alone do not pass for the model.
        assert_mentions(&fresh.fetch_all().unwrap_err(), &[reason, &[UNET]].concat());
        assert_eq!(old.fetch_all(), Ok(old.snapshot(FIRST)));
        assert_mentions(old.told().lines().last().unwrap(), &[reason, &["using the cached commit"]].concat());
        old.settings.offline_by = Some("HF_HUB_OFFLINE");
        assert_holds(&old.fetch_all().unwrap(), &model());
        assert_mentions(&old.fetch(&repository().revision(SECOND), true).unwrap_err(), &[UNET]);

        server.recover();
        old.settings.offline_by = None;
        old.settings.download_timeout = usual;
        assert_holds(&old.fetch_all().unwrap(), &update());
    }
}

#[test]
fn a_silent_hub_is_asked_once_if_the_cache_has_the_model() {
    let server = Server::new(model());
    server.fail("/api/", ALWAYS, Fault::Stall);
    let machine = server.machine(&[("HF_HUB_ETAG_TIMEOUT", "0.05")]);
    machine.plant(FIRST, &model());
    assert_eq!(machine.fetch_all(), Ok(machine.snapshot(FIRST)));
    assert_mentions(&machine.told(), &["using the cached commit", "HF_HUB_ETAG_TIMEOUT"]);
    assert!(!machine.told().contains("trying again"));
}

#[test]
fn a_download_resumes_within_a_run_and_across_runs() {
    let server = Server::new(model());
    let machine = server.machine(&[]);
    let text = &model()[UNET];
    write(&partial_unet(&machine), &text[..100]);
    server.fail(UNET, 1, Fault::Cut);
    assert_holds(&machine.fetch_all().unwrap(), &model());
    let ranges = Vec::from_iter(server.gets(UNET).iter().map(|request| request.headers["range"].clone()));
    assert_eq!(ranges, ["bytes=100-".to_owned(), format!("bytes={}-", 100 + (text.len() - 100) / 2)]);
}

#[test]
fn a_download_starts_over_if_it_cannot_resume() {
    let text = &model()[UNET];
    let cases = [
        ("wrong".to_owned(), None),
        ("x".repeat(text.len()), None),
        (text.repeat(2), None),
        (text[..100].to_owned(), Some(Fault::Body(text.clone()))),
        (text[..100].to_owned(), Some(status("206 Partial Content\r\ncontent-range: bytes 7-9/10"))),
    ];
    for (partial, fault) in cases {
        let server = Server::new(model());
        let machine = server.machine(&[]);
        write(&partial_unet(&machine), &partial);
        if let Some(fault) = fault {
            server.fail(UNET, 1, fault);
        }
        assert_holds(&machine.fetch_all().unwrap(), &model());
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_named() {
    let server = Server::new(model());
    let machine = server.machine(&[]);
    fs::create_dir_all(machine.cached("blobs")).unwrap();
    std::os::unix::fs::symlink("/dev/full", partial_unet(&machine)).unwrap();
    assert_mentions(&machine.fetch_all().unwrap_err(), &[UNET, "No space left", "HF_HUB_CACHE"]);
    assert_eq!(server.gets(UNET).len(), 1);
    assert!(!machine.cached("refs/main").exists());
}

#[test]
fn a_name_that_gives_no_model_says_why() {
    let server = Server::new(files(&["README.md", "art.safetensors"]));
    let machine = server.machine(&[]);
    assert_mentions(
        &machine.fetch_all().unwrap_err(),
        &["`owner/name`", "single files", "`art.safetensors`"],
    );
    assert_mentions(&machine.fetch(&repository().revision("v2"), true).unwrap_err(), &["404", "revision"]);
    server.fail("/api/", 1, Fault::Body("<html>Sign in to this network</html>".to_owned()));
    assert_mentions(&machine.fetch_all().unwrap_err(), &["no list of files"]);
    assert!(!machine.settings.cache.exists());
}

#[test]
fn names_from_the_server_do_not_climb() {
    const CLIMBING: &str = "../../../escaped";
    let refusal = |server: &Server| {
        let machine = server.machine(&[]);
        let refusal = machine.fetch_all().unwrap_err();
        let mut folders = machine.snapshot(FIRST).join("unet");
        while folders.starts_with(machine.home.path()) {
            assert!(!folders.join("escaped").exists());
            folders.pop();
        }
        refusal
    };

    let server = Server::new(model());
    server.fail("/api/", 1, Fault::Body(json!({"sha": CLIMBING}).to_string()));
    assert_mentions(&refusal(&server), &[CLIMBING, "as the commit"]);

    let file = |path| json!({"rfilename": path, "blobId": CLIMBING, "size": 0});
    let listing = json!({"sha": FIRST, "siblings": [file("unet/config.json"), file(UNET)]});
    server.fail("/api/", 1, Fault::Body(listing.to_string()));
    server.fail("unet/config.json", 1, status(&format!("200 OK\r\netag: \"{CLIMBING}\"")));
    assert_mentions(&refusal(&server), &[CLIMBING, "ETag"]);

    let mut sharded = files(&["unet/config.json", &format!("unet/{CLIMBING}")]);
    sharded.insert(format!("{UNET}.index.json"), json!({"weight_map": {"a": CLIMBING}}).to_string());
    server.push(FIRST, sharded);
    assert_mentions(&refusal(&server), &[CLIMBING, "its own folder"]);
    assert!(server.gets("escaped").is_empty());
}
