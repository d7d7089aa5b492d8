//! The audit of files, on weights that were trained, decayed, cast or left alone.

use std::path::{Path, PathBuf};

use burn::tensor::{DType, Device, TensorData};
use gradzoo_conformance::audit::{Audit, State, compare, inspect};
use gradzoo_ops::files::{TensorFile, write_tensors};
use gradzoo_ops::{Rng, stats};
use rstest::rstest;
use tempfile::TempDir;

type Tensors = Vec<(String, TensorData)>;

const NONE: &[&str] = &[];

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(name)
}

fn read(path: &Path) -> Tensors {
    let file = TensorFile::open(path).unwrap();
    file.names().map(|name| (name.to_owned(), file.data(name).unwrap())).collect()
}

fn write(folder: &Path, name: &str, tensors: &Tensors) -> PathBuf {
    let path = folder.join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    write_tensors(&path, tensors).unwrap();
    path
}

/// Applies `change` to each f32 value of the tensors whose name has `part`.
fn changed(mut tensors: Tensors, part: &str, mut change: impl FnMut(f32) -> f32) -> Tensors {
    for (_, data) in tensors.iter_mut().filter(|(name, _)| name.contains(part)) {
        let values = data.iter::<f32>().map(&mut change).collect();
        *data = TensorData::new(values, data.shape().clone()).convert_dtype(data.dtype());
    }
    tensors
}

fn cast(tensors: Tensors, dtype: DType) -> Tensors {
    tensors.into_iter().map(|(name, data)| (name, data.convert_dtype(dtype))).collect()
}

/// Two layers, with a norm whose gains are all 1 and a bias of few elements.
fn model() -> Tensors {
    let mut rng = Rng::new(0);
    let mut layer = |name: &str| {
        let mut normal = |shape: &[usize]| rng.normal(shape, 0.05, &Device::flex()).to_data();
        [("weight", normal(&[40, 30])), ("bias", normal(&[3])), ("norm.weight", TensorData::from([1f32; 40]))]
            .map(|(tensor, data)| (format!("{name}.{tensor}"), data))
    };
    [layer("down"), layer("up")].concat()
}

fn trained(tensors: Tensors, part: &str, step: f32) -> Tensors {
    let mut rng = Rng::new(1);
    changed(tensors, part, |value| value + if rng.below(2) == 0 { step } else { -step })
}

fn decayed(tensors: Tensors, part: &str, share: f32, steps: usize) -> Tensors {
    changed(tensors, part, |value| (0..steps).fold(value, |value, _| value * (1.0 - share)))
}

fn audit(before: &Tensors, after: &Tensors, patterns: &[&str]) -> Audit {
    let folder = TempDir::new().unwrap();
    compare(&write(folder.path(), "a", before), &write(folder.path(), "b", after), patterns).unwrap()
}

const DOWN: [&str; 3] = ["down.bias", "down.norm.weight", "down.weight"];

#[rstest]
#[case("diffusers/pytorch_lora_weights.safetensors", "text_encoder.", "lora_B", "text_encoder")]
#[case("diffusers-folded/pytorch_lora_weights.safetensors", "text_encoder.", ".up.", "text_encoder")]
#[case("kohya/lora.safetensors", "lora_te_", "lora_up", "lora_te")]
#[case("peft/text_encoder/adapter_model.safetensors", "text_model", "lora_B", "base_model")]
fn zero_up_matrices_of_the_text_encoder_are_found_in_every_dialect(
    #[case] file: &str,
    #[case] component: &str,
    #[case] up: &str,
    #[case] module: &str,
) {
    let (folder, sound) = (TempDir::new().unwrap(), fixture("sd15-lora").join(file));
    assert!(inspect(&sound).unwrap().passed());
    let (text, rest): (Tensors, Tensors) =
        read(&sound).into_iter().partition(|(name, _)| name.contains(component));
    let audit =
        inspect(&write(folder.path(), "lora.safetensors", &[changed(text, up, |_| 0.0), rest].concat()))
            .unwrap();
    assert_eq!((audit.passed(), audit.tensors_with(State::ZeroUp).len()), (false, 8));
    assert!(
        audit.to_string().contains(&format!("\n    in the text encoder: all 8 under `{module}`\n")),
        "{audit}"
    );
}

#[test]
fn zero_matrices_and_values_that_are_not_finite_are_found_but_not_zero_biases() {
    let tensors = changed(changed(model(), "down", |_| 0.0), "up.bias", |_| f32::NAN);
    let folder = TempDir::new().unwrap();
    let buffer = ("up.running_var".to_owned(), TensorData::from([1.0, f32::INFINITY]));
    let audit = inspect(&write(folder.path(), "model", &[tensors, vec![buffer]].concat())).unwrap();
    assert_eq!(audit.tensors_with(State::ZeroMatrix), ["down.weight"]);
    assert_eq!(audit.tensors_with(State::NonFinite), ["up.bias", "up.running_var"]);
}

#[test]
fn folders_and_pytorch_files_of_sound_weights_pass() {
    for name in ["sd15-lora", "sd15-lora/peft", "sd15/unet", "hallo-checkpoint/net.pth"] {
        assert!(inspect(&fixture(name)).unwrap().passed(), "{name}");
    }
    let audit = compare(&fixture("hallo"), &fixture("hallo-checkpoint"), NONE).unwrap();
    assert_eq!(
        (audit.tensors_with(State::NotMoved).len(), audit.tensors_with(State::Moved).len()),
        (1666, 0)
    );
}

#[rstest]
fn a_cast_is_no_movement(
    #[values(DType::F32, DType::F16, DType::BF16)] before: DType,
    #[values(DType::F32, DType::F16, DType::BF16)] by_way_of: DType,
    #[values(DType::F32, DType::F16, DType::BF16)] after: DType,
) {
    let before = cast(model(), before);
    let audit = audit(&before, &cast(cast(before.clone(), by_way_of), after), NONE);
    assert_eq!((audit.passed(), audit.tensors_with(State::NotMoved).len()), (false, 6));
}

#[test]
fn a_step_below_the_spacing_of_the_earlier_type_is_movement() {
    let before = cast(model(), DType::F16);
    let audit = audit(&before, &trained(cast(before.clone(), DType::F32), "up", 2e-7), NONE);
    assert_eq!((audit.passed(), audit.tensors_with(State::Unchanged)), (true, DOWN.to_vec()));
}

#[rstest]
#[case(1e-5, 1, DType::F32)]
#[case(1e-7, 3000, DType::F32)]
#[case(1e-6, 500, DType::F32)]
#[case(1e-3, 700, DType::F32)]
#[case(1e-5, 1000, DType::F16)]
#[case(1e-4, 300, DType::BF16)]
fn weight_decay_is_told_from_training(#[case] share: f32, #[case] steps: usize, #[case] saved_as: DType) {
    let after = cast(trained(decayed(model(), "", share, steps), "up", 0.02), saved_as);
    for patterns in [NONE, &["*"]] {
        let audit = audit(&model(), &after, patterns);
        assert_eq!((audit.passed(), audit.tensors_with(State::DecayOnly)), (false, DOWN.to_vec()));
        assert_eq!(audit.tensors_with(State::Moved).len(), 3);
    }
}

#[test]
fn gains_that_all_step_down_have_trained() {
    let after = changed(trained(model(), "", 1e-3), "norm", |_| 0.999);
    assert_eq!(audit(&model(), &after, NONE).tensors_with(State::Moved).len(), 6);
}

/// Adam's first step is the same for every element, and the real one of PyTorch here also decays.
#[test]
fn pytorchs_own_adamw_steps_all_count_as_movement() {
    let steps = read(&fixture("sd15-lora/expected.adamw.safetensors"));
    let after = |step: &str| {
        Tensors::from_iter(
            steps.iter().filter_map(|(name, data)| Some((name.strip_prefix(step)?.to_owned(), data.clone()))),
        )
    };
    let audit = audit(&after("step1."), &after("step5."), &["*"]);
    assert_eq!((audit.passed(), audit.tensors_with(State::Moved).len()), (true, 180));
}

#[test]
fn patterns_say_what_must_move_and_what_must_not() {
    let after = trained(model(), "up", 1e-3);
    assert!(audit(&model(), &after, &["up"]).passed());
    let swapped = audit(&model(), &after, &["down"]);
    assert_eq!(
        (swapped.tensors_with(State::NotMoved), swapped.tensors_with(State::FrozenMoved).len()),
        (DOWN.to_vec(), 3)
    );
    insta::assert_snapshot!(swapped);
    let frozen_decays = audit(&model(), &decayed(after.clone(), "down", 1e-4, 1), &["up"]);
    assert_eq!(frozen_decays.tensors_with(State::FrozenMoved), DOWN);

    let partial = after[3..].to_vec();
    assert_eq!(audit(&model(), &partial, &["*"]).tensors_with(State::Missing), DOWN);
    let unasked = audit(&model(), &partial, &["up"]);
    assert_eq!((unasked.passed(), unasked.tensors_with(State::Unmatched)), (true, DOWN.to_vec()));
}

#[test]
fn one_element_at_the_end_of_a_long_tensor_counts() {
    let long = Rng::new(0).normal(&[2_500_000], 1.0, &Device::flex()).to_data();
    let mut values = stats::widen(&long);
    values[2_499_999] *= 1.001;
    let after = TensorData::new(values, [2_500_000]).convert_dtype(DType::F32);
    let named = |data| vec![("table".to_owned(), data)];
    assert_eq!(audit(&named(long), &named(after), NONE).tensors_with(State::Moved), ["table"]);
}

#[test]
fn a_folder_is_its_shards_without_copies_and_trainer_state() {
    let [before, after] = [(); 2].map(|()| TempDir::new().unwrap());
    write(before.path(), "my unét/model.safetensors", &model());
    write(before.path(), "my unét/model.fp16.safetensors", &cast(model(), DType::F16));
    let moved = trained(model(), "", 1e-3);
    write(after.path(), "my unét/model-1.safetensors", &moved[..2].to_vec());
    write(after.path(), "my unét/model-2.SAFETENSORS", &moved[2..].to_vec());
    for stray in ["optimizer.bin", "my unét/model.bin", "my unét/._model.safetensors", "notes.txt"] {
        std::fs::write(after.path().join(stray), "not weights").unwrap();
    }
    let audit = compare(before.path(), after.path(), &["my unét"]).unwrap();
    assert_eq!((audit.passed(), audit.tensors_with(State::Moved).len()), (true, 6));
}
