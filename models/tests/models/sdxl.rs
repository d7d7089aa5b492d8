//! The dual CLIP and the added conditioning.

use std::path::Path;

use gradzoo_models::{
    Context, DualClip, ModelFolder, Prompt, StableDiffusion, StableDiffusionConfig, Tokens,
};
use gradzoo_ops::files::FileError;
use gradzoo_ops::{Rng, params};
use rstest::rstest;
use serde_json::{Value, json};

use crate::{assert_refuses, copy_of, distance, edit, fixture, normal};

const TIME_IDS: [[f32; 6]; 1] = [[1024.0, 768.0, 0.0, 16.0, 1024.0, 1024.0]];

fn load(folder: &Path) -> Result<StableDiffusion, FileError> {
    StableDiffusion::load(&ModelFolder::open(folder)?, &crate::device().autodiff())
}

fn tokens(ids: &[usize]) -> Tokens {
    Tokens::new([ids]).unwrap()
}

#[rstest]
fn what_is_called_unreachable_is_exactly_what_gets_no_gradient(#[values(0, 1, 2, 3)] skipped: usize) {
    let model = load(&fixture("sdxl")).unwrap().skip_clip_layers(skipped).unwrap();
    let prompt = Prompt::sdxl(tokens(&[98, 5, 99]), tokens(&[98, 5, 99]), &TIME_IDS);
    let mut gradients =
        model.loss(normal([1, 4, 8, 8], 1).autodiff(), &prompt, &mut Rng::new(0)).unwrap().backward();
    let paths = model.unreachable();
    assert_eq!(paths.len(), skipped + 1);
    for (name, value) in params::values(&model) {
        let is_listed = paths.iter().any(|path| name.starts_with(&format!("{path}.")));
        assert_eq!(value.take_gradient(&mut gradients).is_none(), is_listed, "{name}");
    }
}

#[test]
fn at_full_size_the_unreachable_tensors_are_178_to_195() {
    let model = StableDiffusionConfig::sdxl().init(&Rng::new(0), &crate::device());
    let (paths, layout) = (model.unreachable(), params::layout(&model));
    let indices =
        (0..layout.len()).filter(|&index| paths.iter().any(|path| layout[index].name.starts_with(path)));
    assert_eq!(Vec::from_iter(indices), Vec::from_iter(178..=195));
}

/// The mask is causal, so the pooled vector is that of the prompt cut off after the place where it is taken.
#[rstest]
#[case::the_largest_id_and_not_a_2(2, &[7, 2, 60, 9, 60], 3)]
#[case::a_named_token_and_not_the_largest(9, &[7, 60, 5, 9, 9], 4)]
fn the_pooled_vector_is_taken_at_the_first_end_token(
    #[case] end: usize,
    #[case] ids: &[usize],
    #[case] kept: usize,
) {
    let folder = copy_of("sdxl");
    edit(&folder.path().join("text_encoder_2/config.json"), json!({"eos_token_id": end}));
    let clip = DualClip::load(&ModelFolder::open(folder.path()).unwrap(), &crate::device()).unwrap();
    let pooled = |ids: &[usize]| clip.forward(&tokens(ids), &tokens(ids)).map(|(_, pooled)| pooled);
    assert!(distance(&pooled(ids).unwrap(), &pooled(&ids[..kept]).unwrap()) < 1e-6);
    match pooled(&ids[..kept - 1]) {
        Ok(earlier) => assert!(end == 2 && distance(&earlier, &pooled(ids).unwrap()) > 0.01),
        Err(error) => assert_eq!((end, error.input()), (9, "input_ids_2")),
    }
}

#[test]
fn an_input_that_does_not_fit_is_named() {
    let model = StableDiffusionConfig::sdxl_tiny().init(&Rng::new(0), &crate::device());
    let refused = |prompt: Prompt| {
        model.loss(normal([1, 4, 8, 8], 0), &prompt, &mut Rng::new(0)).unwrap_err().input().to_owned()
    };
    let states = || Context::from(normal([1, 3, 20], 0));
    assert_eq!(refused(tokens(&[1, 2]).into()), "input_ids");
    assert_eq!(refused(Prompt::sdxl(tokens(&[1, 2]), tokens(&[1]), &TIME_IDS)), "input_ids_2");
    assert_eq!(refused(Prompt::sdxl(tokens(&[1]), tokens(&[100]), &TIME_IDS)), "input_ids_2");
    assert_eq!(refused(Prompt::sdxl(tokens(&[1]), tokens(&[1]), &[])), "time_ids");
    assert_eq!(refused(states().into()), "text_embeds");
    assert_eq!(refused(states().with_added(normal([1, 11], 0), &TIME_IDS).into()), "text_embeds");
    assert_eq!(model.skip_clip_layers(3).unwrap_err().input(), "layers");

    let plain = StableDiffusionConfig::sd15_tiny().init(&Rng::new(0), &crate::device());
    let context = Context::from(normal([1, 3, 12], 0)).with_added(normal([1, 10], 0), &TIME_IDS);
    assert_eq!(
        plain.unet().forward(normal([1, 4, 8, 8], 0), &[1.0], context).unwrap_err().input(),
        "text_embeds"
    );
}

#[rstest]
#[case("unet/config.json", "addition_embed_type", json!("image"))]
#[case("unet/config.json", "addition_embed_type", json!(null))]
#[case("unet/config.json", "projection_class_embeddings_input_dim", json!(20))]
#[case("unet/config.json", "cross_attention_dim", json!(12))]
#[case("text_encoder/config.json", "architectures", json!(["CLIPTextModelWithProjection"]))]
#[case("text_encoder_2/config.json", "architectures", json!(["CLIPTextModel"]))]
#[case("text_encoder_2/config.json", "projection_dim", json!(12))]
#[case("text_encoder_2/config.json", "eos_token_id", json!(100))]
fn configs_that_do_not_fit_together_are_refused(#[case] file: &str, #[case] key: &str, #[case] value: Value) {
    let folder = copy_of("sdxl");
    edit(&folder.path().join(file), json!({ key: value }));
    assert_refuses(load(folder.path()).unwrap_err(), file, key, &value);
}

#[rstest]
fn one_encoder_is_not_enough(#[values("text_encoder", "text_encoder_2")] lost: &str) {
    let folder = copy_of("sdxl");
    std::fs::remove_dir_all(folder.path().join(lost)).unwrap();
    assert!(load(folder.path()).unwrap_err().to_string().ends_with(&format!("no `{lost}` in it")));
}

/// With the published `eos_token_id`, transformers pools at the largest id, which an added token has.
#[test]
fn the_pooled_vector_is_taken_at_an_added_token() {
    let folder = copy_of("sdxl");
    edit(&folder.path().join("text_encoder_2/config.json"), json!({"eos_token_id": 2}));
    let model = load(folder.path()).unwrap().add_tokens(0, normal([1, 8], 0)).unwrap();
    let clip = model.add_tokens(1, normal([1, 12], 0)).unwrap().dual_clip().unwrap();
    let pooled = |ids: &[usize]| clip.forward(&tokens(ids), &tokens(ids)).unwrap().1;
    assert!(distance(&pooled(&[98, 100, 7, 99]), &pooled(&[98, 100])) < 1e-6);
}
