//! Hallo's component folders and its flat checkpoint.

use std::path::Path;

use gradzoo_models::{Hallo, HalloConfig, ModelFolder, Precision};
use gradzoo_ops::files::{FileError, TensorFile, write_state_dict};
use gradzoo_ops::{Rng, stats};
use rstest::rstest;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{assert_refuses, copy_of, edit, fingerprints, fixture};

const CHECKPOINT: &str = "hallo-checkpoint/net.pth";

fn load(folder: &Path) -> Result<Hallo, FileError> {
    Hallo::load(&ModelFolder::open(folder)?, &crate::device())
}

#[test]
fn the_flat_checkpoint_gives_the_model_of_the_folders() {
    let folder = copy_of("hallo");
    for component in std::fs::read_dir(folder.path()).unwrap() {
        std::fs::remove_file(component.unwrap().path().join("diffusion_pytorch_model.safetensors")).unwrap();
    }
    std::fs::copy(fixture(CHECKPOINT), folder.path().join("net.pth")).unwrap();
    let model = load(folder.path()).unwrap();
    assert_eq!(fingerprints(&model), fingerprints(&load(&fixture("hallo")).unwrap()));
    assert!(
        model.save(folder.path(), Precision::F16).unwrap_err().to_string().contains("without a `net.pth`")
    );
}

#[test]
fn a_checkpoint_without_configs_must_be_of_the_published_size() {
    let message = load(&fixture("hallo-checkpoint")).unwrap_err().to_string();
    assert!(message.contains("misshapen: reference_unet.conv_in.bias: expected [320], found [8]"));
    assert!(message.ends_with("and 2595 more") && message.lines().count() == 20, "{message}");
}

#[rstest]
#[case(|bytes: &mut Vec<u8>| bytes.truncate(bytes.len() / 2), "cannot be read")]
#[case(|bytes: &mut Vec<u8>| bytes.truncate(3), "cannot be read")]
#[case(|bytes: &mut Vec<u8>| bytes.clear(), "an empty file")]
#[case(|bytes: &mut Vec<u8>| *bytes = b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "Git LFS")]
fn a_broken_checkpoint_is_refused(#[case] spoil: fn(&mut Vec<u8>), #[case] description: &str) {
    let (folder, mut bytes) = (TempDir::new().unwrap(), std::fs::read(fixture(CHECKPOINT)).unwrap());
    spoil(&mut bytes);
    std::fs::write(folder.path().join("net.pth"), bytes).unwrap();
    let message = load(folder.path()).unwrap_err().to_string();
    assert!(message.contains("net.pth: expected") && message.contains(description), "{message}");
}

#[test]
fn a_saved_model_loads_again() {
    let (folder, model) = (TempDir::new().unwrap(), HalloConfig::tiny().init(&Rng::new(4), &crate::device()));
    model.save(folder.path(), Precision::F32).unwrap();
    assert_eq!(fingerprints(&load(folder.path()).unwrap()), fingerprints(&model));
}

#[rstest]
#[case("denoising_unet", "use_inflated_groupnorm", json!(false))]
#[case("denoising_unet", "use_audio_module", json!(null))]
#[case("denoising_unet", "unet_use_temporal_attention", json!(true))]
#[case("denoising_unet", "stack_enable_blocks_name", json!(["up", "down"]))]
#[case("denoising_unet", "stack_enable_blocks_depth", json!([0, 1, 2]))]
#[case("denoising_unet", "motion_module_resolutions", json!([1, 2, 4]))]
#[case("denoising_unet", "attention_head_dim", json!(8))]
#[case("denoising_unet", "attention_head_dim", json!([2, 12, 2, 2]))]
#[case("denoising_unet", "out_channels", json!(8))]
#[case("denoising_unet", "motion_module_kwargs.norm_num_groups", json!(null))]
#[case("denoising_unet", "motion_module_kwargs.num_attention_heads", json!(9))]
#[case("denoising_unet", "motion_module_kwargs.attention_block_types", json!(["Temporal_Cross"]))]
#[case("denoising_unet", "motion_module_kwargs.temporal_attention_dim_div", json!(2))]
#[case("reference_unet", "layers_per_block", json!(2))]
#[case("reference_unet", "block_out_channels", json!([8, 12, 16, 20]))]
#[case("reference_unet", "_landmark_net", json!(true))]
#[case("face_locator", "conditioning_embedding_channels", json!(12))]
#[case("face_locator", "block_out_channels", json!([]))]
#[case("imageproj", "cross_attention_dim", json!(12))]
#[case("audioproj", "output_dim", json!(7))]
#[case("audioproj", "seq_len", json!(0))]
fn a_config_that_does_not_fit_is_refused(#[case] component: &str, #[case] key: &str, #[case] value: Value) {
    let (folder, file) = (copy_of("hallo"), format!("{component}/config.json"));
    edit(&folder.path().join(&file), json!({ key: value }));
    assert_refuses(load(folder.path()).unwrap_err(), &file, key, &value);
}

#[test]
fn our_flat_checkpoint_has_the_tensors_and_the_buffers_of_the_originals() {
    let (folder, model) = (TempDir::new().unwrap(), load(&fixture("hallo")).unwrap());
    model.save_checkpoint(folder.path()).unwrap();
    let files =
        [folder.path().join("net.pth"), fixture(CHECKPOINT)].map(|path| TensorFile::open_any(&path).unwrap());
    assert!(
        files[0].names().eq(files[1].names())
            && files[0].names().any(|name| name.ends_with("pos_encoder.pe"))
    );
    for name in files[0].names() {
        let [ours, theirs] = files.each_ref().map(|file| file.floats(name, &crate::device()).unwrap());
        assert!(ours.shape() == theirs.shape() && stats::relative_error(&ours, &theirs) < 1e-6, "{name}");
    }
    assert_eq!(fingerprints(&load(folder.path()).unwrap()), fingerprints(&model));
}

#[test]
fn stage_2_starts_from_stage_1_and_a_motion_module_with_fresh_audio_modules() {
    let (folder, whole) = (TempDir::new().unwrap(), TensorFile::open_any(&fixture(CHECKPOINT)).unwrap());
    let write = |file: &str, component: &str, takes: &dyn Fn(&str) -> bool| {
        let own = |name: &str| Some(name.strip_prefix(component)?.strip_prefix('.')?.to_owned());
        let part = whole.clone().renamed(|name| own(name).filter(|name| takes(name))).unwrap();
        let shapes = Vec::from_iter(part.names().map(|name| (name.to_owned(), part.shape(name).unwrap())));
        let values = |index: usize| part.data(&shapes[index].0).unwrap().iter().collect();
        write_state_dict(&folder.path().join(file), &shapes, values).unwrap();
    };
    for component in ["reference_unet", "denoising_unet", "face_locator", "imageproj"] {
        write(&format!("{component}.pth"), component, &|name| !name.contains("_modules"));
    }
    let trained = load(&fixture("hallo")).unwrap();
    let start = || {
        Hallo::from_stage_1(
            trained.config(),
            folder.path(),
            &folder.path().join("mm.ckpt"),
            &Rng::new(3),
            &crate::device(),
        )
    };

    write("mm.ckpt", "denoising_unet", &|name| name.contains("motion_modules"));
    let (fresh, trained_values) =
        (fingerprints(&trained.config().init(&Rng::new(3), &crate::device())), fingerprints(&trained));
    for (name, value) in fingerprints(&start().unwrap()) {
        assert_eq!(
            value,
            if name.contains("audio") { fresh[&name] } else { trained_values[&name] },
            "{name}"
        );
    }
    // AnimateDiff's first version has no module in the mid block.
    write("mm.ckpt", "denoising_unet", &|name| {
        name.contains("motion_modules") && !name.contains("mid_block")
    });
    let message = start().unwrap_err().to_string();
    assert!(
        message.contains("mm.ckpt") && message.contains("missing: mid_block.motion_modules"),
        "{message}"
    );
}
