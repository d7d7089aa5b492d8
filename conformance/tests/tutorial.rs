//! The code of `docs/tutorial.md`, and that the page and the README have this code and its real output.

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::gelu;
use gradzoo_conformance::{Block, Gate, Recipe, Status};

#[derive(Module, Debug)]
struct Model {
    stem: Linear,
    body: Block<Linear>,
    head: Linear,
}

impl Model {
    fn new(device: &Device) -> Self {
        Self {
            stem: LinearConfig::new(8, 16).init(device),
            body: Block::new(LinearConfig::new(16, 16).init(device)),
            head: LinearConfig::new(16, 2).init(device),
        }
    }

    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        let x = self.stem.forward(x);
        let update = self.body.call(x.clone(), |body, x| gelu(body.forward(x)));
        self.head.forward(x + update)
    }

    fn forward_with_the_bug(&self, x: Tensor<2>) -> Tensor<2> {
        let x = self.stem.forward(x);
        let update = self.body.call(x.clone(), |body, x| gelu(body.forward(x)));
        self.head.forward(x.detach() + update)
    }
}

type Batch = (Tensor<2>, Tensor<2>);

fn gate(forward: fn(&Model, Tensor<2>) -> Tensor<2>) -> Gate<'static, Model, Batch> {
    Gate::new(
        "mlp",
        Model::new,
        |data| (data.normal([4, 8]), data.normal([4, 2])),
        move |model, (input, target)| (forward(model, input.clone()) - target.clone()).square().mean(),
    )
    .recipe(Recipe::expecting(["*"]))
}

#[test]
fn every_parameter_trains() {
    let report = gate(Model::forward).run().unwrap();
    report.assert_passed();
    insta::assert_snapshot!(report.coverage());
}

const TUTORIAL: &str = include_str!("../../docs/tutorial.md");

/// The text of each block of a page that is fenced as this `language`.
fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let fenced = page.split("```").skip(1).step_by(2);
    fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

#[test]
fn the_page_has_this_code() {
    let blocks = blocks(TUTORIAL, "rust");
    assert!(blocks.len() >= 4);
    let words = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in blocks.iter().flat_map(|block| block.split("\n\n")) {
        assert!(words(include_str!("tutorial.rs")).contains(&words(part)), "{part}");
    }
}

#[test]
fn the_pages_have_the_real_output() {
    let failure = gate(Model::forward_with_the_bug).run().unwrap();
    assert_eq!(failure.status(), Status::Fail);
    // The slopes depend on how the processor rounds.
    let without_slopes =
        |text: &str| Vec::from_iter(text.lines().filter(|line| !line.contains("seen:"))).join("\n");
    let output = without_slopes(&failure.to_string()) + &gate(Model::forward).run().unwrap().coverage();
    let shown = [blocks(TUTORIAL, "text"), blocks(include_str!("../../README.md"), "text")].concat();
    assert_eq!(shown.len(), 3);
    for block in shown {
        assert!(output.contains(&without_slopes(block)), "{failure}");
    }
}
