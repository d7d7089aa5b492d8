//! The trainer's EMA, and groups of parameters.

use burn::nn::LinearConfig;
use gradzoo_conformance::{Checker, Gate, Recipe, Verdict, ema_decay};
use rstest::rstest;

#[rstest]
#[case(Checker::new().ema(ema_decay), &[], "")]
#[case(Checker::new().ema(|_| 1.0), &["0.weight", "0.bias", "1.weight", "1.bias"], "its EMA stood still")]
#[case(Checker::new().group("1", 0.05, Some(0.1)), &[], "")]
#[case(Checker::new().group("1", 0.0, None), &["1.weight", "1.bias"], "with a zero gradient")]
fn what_a_step_leaves_behind_is_not_applied(
    #[case] checker: Checker,
    #[case] lost: &[&str],
    #[case] words: &str,
) {
    let gate = Gate::new(
        "pair",
        |device| [(); 2].map(|()| LinearConfig::new(3, 3).init(device)),
        |data| data.normal([4, 3]),
        |[first, second], x| second.forward(first.forward(x.clone())).square().mean(),
    );
    let report = gate.recipe(Recipe::expecting(["*"])).checker(checker).run().unwrap();
    assert_eq!(report.cells()[0].params_with(Verdict::NotApplied), lost, "{report}");
    assert_eq!(report.cells()[0].updated(), 4 - lost.len());
    assert!(report.to_string().contains(words), "{report}");
}
