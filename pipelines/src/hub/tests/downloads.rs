//! Downloads from a Hub that works.

use std::fs::{self, File};
use std::path::Path;
use std::thread;
use std::time::Duration;

use super::machine::{
    FIRST, Files, SECOND, UNET, UNET_FP16, VAE, assert_mentions, files, model, repository, write,
};
use super::server::{Fault, Server, etag};

#[track_caller]
pub(super) fn assert_holds(snapshot: &Path, files: &Files) {
    for (path, text) in files {
        assert_eq!(&fs::read_to_string(snapshot.join(path)).unwrap(), text, "{path}");
    }
}

/// The model with another UNet.
pub(super) fn update() -> Files {
    let mut update = model();
    update.insert(UNET.to_owned(), "trained further ".repeat(100));
    update
}

#[test]
fn the_cache_has_the_layout_of_huggingface_hub() {
    for lists_only_names in [false, true] {
        let server = Server::new(model());
        server.state().lists_only_names = lists_only_names;
        let machine = server.machine(&[]);
        assert_eq!(machine.fetch_all(), Ok(machine.snapshot(FIRST)));
        assert_holds(&machine.snapshot(FIRST), &model());
        assert_eq!(fs::read_to_string(machine.cached("refs/main")).unwrap(), FIRST);
        let blobs = model().into_iter().map(|(path, text)| (etag(&path, &text), text)).collect();
        assert_holds(&machine.cached("blobs"), &blobs);
        assert_eq!(fs::read_dir(machine.cached("blobs")).unwrap().count(), blobs.len());
        #[cfg(unix)]
        assert_eq!(
            fs::read_link(machine.snapshot(FIRST).join(UNET)).unwrap(),
            Path::new("../../../blobs").join(etag(UNET, &model()[UNET]))
        );
        let size = model()[UNET].len();
        assert_mentions(&machine.told(), &[&format!("{UNET} 0/{size}"), &format!("{UNET} {size}/{size}")]);
    }
}

#[test]
fn a_mirror_may_have_its_own_etags() {
    let server = Server::new(model());
    server.state().lists_only_names = true;
    server.state().has_own_etags = true;
    assert_holds(&server.machine(&[]).fetch_all().unwrap(), &model());
}

#[test]
fn a_new_commit_costs_only_the_files_that_changed() {
    let server = Server::new(model());
    let machine = server.machine(&[]);
    machine.fetch_all().unwrap();
    machine.fetch_all().unwrap();
    server.push(SECOND, update());
    assert_eq!(machine.fetch_all(), Ok(machine.snapshot(SECOND)));
    assert_eq!(server.gets("/resolve/").len(), model().len() + 1);
    assert_eq!(fs::read_to_string(machine.cached("refs/main")).unwrap(), SECOND);
    assert_holds(&machine.snapshot(FIRST), &model());
    assert_holds(&machine.snapshot(SECOND), &update());
}

#[test]
fn a_push_during_the_download_does_not_mix_commits() {
    let server = Server::new(model());
    server.state().commits.insert(SECOND, update());
    server.fail("unet/config.json", 1, Fault::Push(SECOND));
    let machine = server.machine(&[]);
    assert_eq!(machine.fetch_all(), Ok(machine.snapshot(FIRST)));
    assert_holds(&machine.snapshot(FIRST), &model());
}

#[test]
fn what_another_tool_left_is_completed_and_a_short_file_replaced() {
    let server = Server::new(model());
    let machine = server.machine(&[]);
    machine.plant(FIRST, &files(&[UNET]));
    write(&machine.snapshot(FIRST).join(VAE), "short");
    assert_holds(&machine.fetch_all().unwrap(), &model());
    assert!(server.gets(UNET).is_empty());
}

#[test]
fn a_known_commit_and_offline_use_need_no_request() {
    let server = Server::new(model());
    let mut machine = server.machine(&[]);
    let [pinned, proposed] = [FIRST, "refs/pr/1"].map(|revision| repository().revision(revision));
    machine.fetch(&pinned, true).unwrap();
    assert!(!machine.cached("refs").exists());
    machine.fetch(&proposed, true).unwrap();
    server.state().requests.clear();
    machine.fetch(&pinned, true).unwrap();
    machine.settings.offline_by = Some("HF_HUB_OFFLINE");
    machine.fetch(&proposed, true).unwrap();
    assert!(server.state().requests.is_empty());
}

#[test]
fn the_configs_of_a_new_commit_do_not_hide_the_old_weights() {
    let server = Server::new(model());
    let mut machine = server.machine(&[]);
    machine.fetch_all().unwrap();
    server.push(SECOND, update());
    assert_eq!(machine.fetch(&repository(), false), Ok(machine.snapshot(SECOND)));
    assert_eq!(server.gets(UNET).len(), 1);
    machine.settings.offline_by = Some("HF_HUB_OFFLINE");
    assert_eq!(machine.fetch_all(), Ok(machine.snapshot(FIRST)));
}

#[test]
fn shards_of_a_variant_are_found_under_old_and_new_names() {
    for (index, shard) in [
        ("safetensors.fp16.index.json", "-00001-of-00001.fp16.safetensors"),
        ("safetensors.index.fp16.json", ".fp16-00001-of-00001.safetensors"),
    ] {
        let shard = format!("diffusion_pytorch_model{shard}");
        let mut half = files(&[&format!("unet/{shard}"), VAE]);
        let map = format!(r#"{{"weight_map": {{"a": "{shard}", "b": "{shard}"}}}}"#);
        half.insert(format!("unet/diffusion_pytorch_model.{index}"), map);
        let server = Server::new(model().into_iter().chain(half.clone()).collect());
        let machine = server.machine(&[]);
        assert_holds(&machine.fetch(&repository().variant("fp16"), true).unwrap(), &half);
        assert!(!machine.snapshot(FIRST).join(UNET).exists());
    }
}

#[test]
fn a_snapshot_of_another_variant_is_not_whole() {
    let server = Server::new(model().into_iter().chain(files(&[UNET_FP16])).collect());
    let mut machine = server.machine(&[]);
    machine.fetch(&repository().variant("fp16"), true).unwrap();
    machine.settings.offline_by = Some("HF_HUB_OFFLINE");
    machine.fetch(&repository().variant("fp16"), true).unwrap();
    assert_mentions(&machine.fetch_all().unwrap_err(), &[&format!("no `{UNET}`"), "HF_HUB_OFFLINE"]);
}

/// Locks belong to open files and not to processes, so threads stand in for the ranks.
#[test]
fn one_rank_downloads_and_the_others_wait() {
    const RANKS: usize = 3;
    let server = Server::new(model());
    let machine = server.machine(&[]);
    // huggingface_hub is busy with the UNet, which holds up the first rank, and that the others.
    let lock = format!(".locks/models--owner--name/{}.lock", etag(UNET, &model()[UNET]));
    let lock = machine.settings.cache.join(lock);
    write(&lock, "");
    let lock = File::open(lock).unwrap();
    lock.lock().unwrap();
    thread::scope(|scope| {
        let ranks = [(); RANKS].map(|()| scope.spawn(|| machine.fetch_all()));
        while machine.told().matches("waiting").count() < RANKS
            && !ranks.iter().any(|rank| rank.is_finished())
        {
            thread::sleep(Duration::from_millis(5));
        }
        let early = server.gets(UNET);
        drop(lock);
        assert!(early.is_empty());
        for rank in ranks {
            assert_holds(&rank.join().unwrap().unwrap(), &model());
        }
    });
    assert_eq!(server.gets("/resolve/").len(), model().len());
}
