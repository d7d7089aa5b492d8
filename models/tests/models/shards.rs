//! Weights in shards.

use std::path::Path;

use gradzoo_models::Unet;
use gradzoo_ops::files::{TensorFile, write_json, write_tensors};
use rstest::rstest;
use serde_json::json;

use crate::{copy_of, device, fingerprints, fixture};

const SHARDS: [&str; 2] = ["first.safetensors", "second.safetensors"];

/// Replaces the UNet's file by two shards, which the index knows by these `names`.
fn shard(unet: &Path, index: &str, names: [&str; 2]) {
    let whole = unet.join("diffusion_pytorch_model.safetensors");
    let (file, mut map) = (TensorFile::open(&whole).unwrap(), json!({}));
    for (number, shard) in SHARDS.iter().enumerate() {
        let own = || file.names().skip(number).step_by(2);
        own().for_each(|name| map[name] = json!(names[number]));
        write_tensors(
            &unet.join(shard),
            &Vec::from_iter(own().map(|name| (name.to_owned(), file.data(name).unwrap()))),
        )
        .unwrap();
    }
    write_json(&unet.join(format!("diffusion_pytorch_model.{index}.json")), &json!({"weight_map": map}))
        .unwrap();
    std::fs::remove_file(whole).unwrap();
}

#[rstest]
fn shards_give_the_same_model_even_through_links(
    #[values("safetensors.index", "safetensors.index.fp16", "fp16.safetensors.index")] index: &str,
) {
    let copy = copy_of("sd21");
    let unet = copy.path().join("unet");
    shard(&unet, index, SHARDS);
    #[cfg(unix)]
    {
        std::fs::rename(unet.join(SHARDS[0]), copy.path().join("blob")).unwrap();
        std::os::unix::fs::symlink("../blob", unet.join(SHARDS[0])).unwrap();
    }
    let [sharded, whole] =
        [unet, fixture("sd21/unet")].map(|folder| fingerprints(&Unet::load(&folder, &device()).unwrap()));
    assert_eq!(sharded, whole);
}

#[rstest]
#[case(["../unet/first.safetensors", SHARDS[1]], "in the index's own folder")]
#[case(["/first.safetensors", SHARDS[1]], "in the index's own folder")]
#[case(["diffusion_pytorch_model.safetensors.index.json", SHARDS[1]], "a weights file")]
#[case(["third.safetensors", SHARDS[1]], "cannot read")]
#[case([SHARDS[1], SHARDS[0]], "as the index says")]
fn an_index_that_leads_astray_is_refused(#[case] names: [&str; 2], #[case] words: &str) {
    let copy = copy_of("sd21");
    shard(&copy.path().join("unet"), "safetensors.index", names);
    let error = Unet::load(&copy.path().join("unet"), &device()).unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
}
