//! wav2vec2 under the gate. It has no denoiser, so it is no family of the matrix.

use gradzoo_conformance::{Gate, Lora, Recipe};
use gradzoo_models::Wav2Vec2Config;
use gradzoo_ops::Rng;

#[test]
fn every_parameter_of_wav2vec2_trains() {
    let gate = Gate::new(
        "wav2vec2",
        |device| Wav2Vec2Config::tiny().init(&Rng::new(0), device),
        |data| (data.normal([2, 3000]), data.normal([2, 5, 3, 4])),
        |model, (sound, target)| {
            (model.forward_resampled(sound.clone(), 5).unwrap() - target.clone()).square().mean()
        },
    );
    let gate = gate.recipe(Recipe::expecting(["*"])).lora(Lora::new(2, 2.0).targets(["q_proj", "v_proj"]));
    gate.run().unwrap().assert_passed();
}
