//! Mixed precision and uneven shares, for a model of one's own.

use burn::nn::{BatchNormConfig, LinearConfig};
use burn::prelude::*;
use gradzoo_conformance::{
    Adapters, Cell, Checker, Checkpointing, Gate, Lora, Precision, Recipe, Report, Status, Subject, Verdict,
};
use gradzoo_ops::AnyTensor;
use gradzoo_training::{Collective, CollectiveError, ThreadRank};

use crate::toy::{Net, Toy};

fn gate<'a>(loss: fn(&Net, &Tensor<2>) -> Tensor<1>) -> Gate<'a, Net, Tensor<2>> {
    Gate::new("net", |device| Toy::default().model(device), |data| data.normal([5, 4]), loss)
        .recipe(Recipe::expecting(["*"]))
}

#[test]
fn burns_own_layers_pass_in_mixed_precision_with_every_check_in_every_cell() {
    let report = Gate::new(
        "norm",
        |device| {
            (LinearConfig::new(4, 4).with_bias(false).init(device), BatchNormConfig::new(4).init(device))
        },
        |data| data.normal([16, 4]),
        |(linear, norm), x| (norm.forward(linear.forward(x.clone())) - x.clone().sin()).square().mean(),
    )
    .output(|(linear, norm), x| norm.forward(linear.forward(x.clone())))
    .recipe(Recipe::expecting(["*"]))
    .checker(Checker::new().learning_rate(1e-6).resume().independent_samples(16).finite_differences())
    .precision(Precision::F16)
    .precision(Precision::Bf16)
    .run()
    .unwrap();
    report.assert_passed();
    assert_eq!(report.cells().len(), 12);
    assert!(report.to_string().contains("steps skipped for overflow: "), "{report}");
}

#[test]
fn adapters_pass_although_a_loss_in_bf16_is_too_coarse_to_show_them() {
    let gate = Gate::new(
        "offset",
        |device| LinearConfig::new(4, 4).init(device),
        |data| data.normal([5, 4]),
        |linear, x| linear.forward(x.clone()).square().mean() + 12.0,
    );
    let gate = gate.recipe(Recipe::expecting(["*"])).lora(Lora::new(2, 0.1).targets(["*"]));
    gate.precision(Precision::Bf16).cell("*/ckpt-off/lora-on/ddp-1").run().unwrap().assert_passed();
}

#[test]
fn a_failure_that_only_f16_brings_on_is_put_down_to_it() {
    let gate = gate(|net, x| (net.forward(x.clone()) * 1e4).square().mean() / 1e8);
    let report =
        gate.precision(Precision::F32).precision(Precision::F16).cell("*/ckpt-off/*/ddp-1").run().unwrap();
    let [wide, half] = report.cells() else { panic!("{report}") };
    assert_eq!((wide.status(), half.id()), (Status::Pass, "net/ckpt-off/lora-off/ddp-1/f16"));
    assert_eq!(half.findings()[0].kind(), Verdict::NonFinite);
    assert_eq!(half.findings()[0].only_with(), ["f16"]);
}

/// Counts each rank as much as any other, whatever its share of the batch.
struct RankByRank(ThreadRank, f64);

impl Collective for RankByRank {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn size(&self) -> usize {
        self.0.size()
    }

    /// It overhears the ranks' weights, which are the only whole numbers that they exchange.
    fn gather(&mut self, bytes: Vec<u8>) -> Result<Vec<Vec<u8>>, CollectiveError> {
        let all = self.0.gather(bytes)?;
        let numbers = all.iter().flat_map(|bytes| bytes[..].try_into()).map(f64::from_le_bytes);
        if let [a, b] = Vec::from_iter(numbers.filter(|number| [1.0, 2.0].contains(number)))[..] {
            self.1 = (a + b) / 2.0 / [a, b][self.rank()];
        }
        Ok(all)
    }

    fn broadcast(&mut self, tensors: Vec<AnyTensor>) -> Result<Vec<AnyTensor>, CollectiveError> {
        self.0.broadcast(tensors)
    }

    fn sum(&mut self, tensors: Vec<AnyTensor>) -> Result<Vec<AnyTensor>, CollectiveError> {
        self.0.sum(tensors.into_iter().map(|tensor| tensor * self.1).collect())
    }
}

#[test]
fn a_mean_of_the_ranks_means_shows_only_with_uneven_shares() {
    let cell = Cell::new("net", Checkpointing::Off, Adapters::Off, 2);
    let checker = Checker::new().collective(|rank| Box::new(RankByRank(rank, 1.0)));
    assert_eq!(checker.check(&Toy::default(), &cell).unwrap().status(), Status::Pass);
    let uneven = checker.uneven_shares().check(&Toy::default(), &cell).unwrap();
    assert_eq!(
        uneven.params_with(Verdict::WrongGradient),
        crate::toy::ALL,
        "{}",
        Report::new(vec![uneven.clone()])
    );
}
