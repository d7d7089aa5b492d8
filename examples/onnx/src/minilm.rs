//! Gates the text encoder all-MiniLM-L6-v2, with its published weights.

mod gate;

#[allow(warnings, clippy::all, reason = "generated")]
mod imported {
    include!(concat!(env!("OUT_DIR"), "/imported/model.rs"));
}

use gradzoo_conformance::Gate;
use imported::Model;

const VOCABULARY: usize = 30522;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let gate = Gate::new(
        "minilm",
        |device| Model::from_file(concat!(env!("OUT_DIR"), "/imported/model.bpk"), device),
        |data| (data.indices([2, 8], VOCABULARY), data.indices([2, 8], 2), data.normal([2, 8, 384])),
        |model, (ids, segments, target)| {
            (model.forward(ids.clone(), ids.ones_like(), segments.clone()) - target.clone()).square().mean()
        },
    );
    let [_, repaired] = gate::before_and_after(&Model::default(), gate)?;
    repaired.assert_passed();
    Ok(())
}
