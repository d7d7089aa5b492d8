//! What both examples do with their model.

use std::error::Error;

use burn::module::Module;
use gradzoo_conformance::{Gate, Recipe, Report, Techniques};
use gradzoo_ops::params;

/// Gates the model as it was imported, and then with its weights made trainable.
///
/// burn-onnx makes layers of the weights that it recognises, and frozen constants of the others. `model` only gives the
/// names and shapes.
pub(crate) fn before_and_after<M: Module, B>(
    model: &M,
    gate: Gate<'_, M, B>,
) -> Result<[Report; 2], Box<dyn Error>> {
    // Constants of one element are the graph's own numbers, such as an epsilon.
    let layout = params::layout(model).into_iter().filter(|param| param.shape.iter().product::<usize>() > 1);
    let weights: Vec<_> = layout.map(|param| param.name).collect();

    let gate = gate.recipe(Recipe::expecting(&weights));
    let as_imported = gate.run()?;
    println!("As imported:\n\n{as_imported}");

    let repaired =
        gate.recipe(Recipe::expecting(&weights).techniques(Techniques::new().train(&weights))).run()?;
    println!("With its weights made trainable:\n\n{repaired}");
    Ok([as_imported, repaired])
}
