//! A three-layer network in which a test can replace one part.

use burn::module::Param;
use burn::nn::{Dropout, DropoutConfig, Linear, LinearConfig};
use burn::prelude::*;
use gradzoo_checkpointing::Block;
use gradzoo_conformance::{
    Adapters, BatchRequest, Cell, CellReport, Checker, Checkpointing, Recipe, Status, Subject, Verdict,
};
use gradzoo_ops::Rng;
use gradzoo_training::{LossError, Objective};

#[derive(Module, Debug)]
pub(crate) struct Net {
    pub(crate) stem: Linear,
    pub(crate) body: Block<Linear>,
    pub(crate) head: Linear,
    pub(crate) dropout: Dropout,
}

pub(crate) const STEM: &[&str] = &["stem.weight", "stem.bias"];
pub(crate) const HEAD: &[&str] = &["head.weight", "head.bias"];
pub(crate) const BELOW_HEAD: &[&str] = &["stem.weight", "stem.bias", "body.weight", "body.bias"];
pub(crate) const ALL: &[&str] =
    &["stem.weight", "stem.bias", "body.weight", "body.bias", "head.weight", "head.bias"];

impl Net {
    pub(crate) fn middle(&self, x: Tensor<2>) -> Tensor<2> {
        self.body.call(x, |body, x| body.forward(x).tanh())
    }

    pub(crate) fn features(&self, x: Tensor<2>) -> Tensor<2> {
        self.middle(self.stem.forward(x))
    }

    pub(crate) fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        self.head.forward(self.features(x))
    }
}

pub(crate) fn zeroed<const D: usize>(param: Param<Tensor<D>>) -> Param<Tensor<D>> {
    Param::from_tensor(param.val().zeros_like())
}

pub(crate) struct Toy {
    pub(crate) build: fn(Net) -> Net,
    pub(crate) forward: fn(&Net, Tensor<2>) -> Tensor<2>,
    /// The forward pass for batches that meet a condition.
    pub(crate) conditional: fn(&Net, Tensor<2>) -> Tensor<2>,
    pub(crate) data: fn(&mut BatchRequest) -> Tensor<2>,
    pub(crate) recipe: Recipe,
    pub(crate) cannot_save: bool,
}

impl Default for Toy {
    fn default() -> Self {
        Self {
            build: |net| net,
            forward: Net::forward,
            conditional: Net::forward,
            data: |request| request.normal([5, 4]),
            recipe: Recipe::expecting(["*"]),
            cannot_save: false,
        }
    }
}

impl Objective<Net> for Toy {
    type Batch = (Tensor<2>, bool);

    fn loss(
        &self,
        net: &Net,
        (x, meets_condition): &Self::Batch,
        _: &mut Rng,
    ) -> Result<Tensor<1>, LossError> {
        let forward = if *meets_condition { self.conditional } else { self.forward };
        Ok((forward(net, x.clone()) - x.clone().sin()).square().mean())
    }
}

impl Subject for Toy {
    type Model = Net;

    fn model(&self, device: &Device) -> Net {
        let linear = || LinearConfig::new(4, 4).init(device);
        (self.build)(Net {
            stem: linear(),
            body: Block::new(linear()),
            head: linear(),
            dropout: DropoutConfig::new(0.3).init(),
        })
    }

    fn recipe(&self, _: Adapters) -> Result<Recipe, String> {
        Ok(self.recipe.clone())
    }

    fn batch(&self, request: &mut BatchRequest) -> Self::Batch {
        ((self.data)(request), request.condition().is_some())
    }

    fn reload(&self, trained: &Net, _: Net, _: &std::path::Path) -> Result<Net, LossError> {
        if self.cannot_save { Err("the disk is full".into()) } else { Ok(trained.clone()) }
    }
}

impl Toy {
    pub(crate) fn computing(forward: fn(&Net, Tensor<2>) -> Tensor<2>) -> Self {
        Self { forward, ..Self::default() }
    }

    pub(crate) fn built(build: fn(Net) -> Net) -> Self {
        Self { build, ..Self::default() }
    }

    pub(crate) fn recipe(self, recipe: Recipe) -> Self {
        Self { recipe, ..self }
    }

    pub(crate) fn check(&self) -> CellReport {
        self.check_with(Checker::new(), Checkpointing::Off, 1)
    }

    pub(crate) fn check_with(
        &self,
        checker: Checker,
        checkpointing: Checkpointing,
        ranks: usize,
    ) -> CellReport {
        checker.check(self, &Cell::new("toy", checkpointing, Adapters::Off, ranks)).unwrap()
    }
}

/// The report has exactly these findings, on exactly these parameters.
#[track_caller]
pub(crate) fn assert_findings(report: &CellReport, expected: &[(Verdict, &[&str])]) {
    let found = report
        .findings()
        .iter()
        .map(|finding| (finding.kind(), Vec::from_iter(finding.params().iter().map(String::as_str))));
    let wanted = expected.iter().map(|(kind, params)| (*kind, params.to_vec()));
    assert_eq!(Vec::from_iter(found), Vec::from_iter(wanted), "{:#?}", report.findings());
    assert_eq!(report.status(), if expected.is_empty() { Status::Pass } else { Status::Fail });
}
