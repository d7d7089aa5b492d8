//! Gates `tiny.onnx`: a convolution, a scale for each channel and a linear layer, with random weights.

mod gate;

#[allow(warnings, clippy::all, reason = "generated")]
mod imported {
    include!(concat!(env!("OUT_DIR"), "/imported/tiny.rs"));
}

use burn::nn::loss::CrossEntropyLossConfig;
use gradzoo_conformance::{Gate, Verdict};
use imported::Model;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let gate = Gate::new(
        "tiny",
        |device| Model::from_file(concat!(env!("OUT_DIR"), "/imported/tiny.bpk"), device),
        |data| (data.normal([4, 1, 6, 6]), data.indices([4], 3)),
        |model, (images, labels)| {
            CrossEntropyLossConfig::new()
                .init(&images.device())
                .forward(model.forward(images.clone()), labels.clone())
        },
    );
    let gate = gate.output(|model, (images, _)| model.forward(images.clone()));
    let [as_imported, repaired] = gate::before_and_after(&Model::default(), gate)?;

    // The scale, and the linear layer's weight and bias.
    assert_eq!(
        as_imported.cells()[0].params_with(Verdict::Untracked),
        ["constant3", "constant4", "constant5"]
    );
    repaired.assert_passed();
    Ok(())
}
