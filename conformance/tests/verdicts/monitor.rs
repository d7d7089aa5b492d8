//! The monitor, around a loop made of Burn's own parts.

use burn::module::Lora as BurnLora;
use burn::nn::attention::{MhaInput, MultiHeadAttention, MultiHeadAttentionConfig};
use burn::nn::transformer::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput};
use burn::nn::{BatchNorm, BatchNormConfig};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::{DType, Gradients};
use gradzoo_conformance::{Monitor, Recipe, Report, Status, Subject, Verdict};
use gradzoo_ops::{Rng, params, seeded, stats};
use gradzoo_training::{StepConfig, Trainer};
use rstest::rstest;

use crate::toy::{ALL, HEAD, Net, STEM, Toy, assert_findings, zeroed};

/// A user's loop. Each part can be replaced.
struct Loop<M> {
    build: fn(&Device) -> M,
    loss: fn(&M, &mut Rng, &Device) -> Tensor<1>,
    collect: fn(Gradients, &M) -> GradientsParams,
    rate: fn(usize) -> f64,
}

impl<M: Module> Loop<M> {
    fn new(build: fn(&Device) -> M, loss: fn(&M, &mut Rng, &Device) -> Tensor<1>) -> Self {
        Self { build, loss, collect: GradientsParams::from_grads, rate: |_| 1e-3 }
    }

    /// The final weights' hashes, and the report with the step at which it came.
    fn run(&self, mut monitor: Option<Monitor>, steps: usize) -> (Vec<u128>, Vec<(usize, Report)>) {
        let (device, mut rng, mut reports) = (plain_device().autodiff(), Rng::new(0), Vec::new());
        seeded(0, &device, || {
            let (mut model, mut optimizer) =
                ((self.build)(&device), AdamWConfig::new().with_weight_decay(0.1).init());
            for step in 1..=steps {
                let gradients = (self.loss)(&model, &mut rng, &device).backward();
                monitor.iter_mut().for_each(|monitor| monitor.after_backward(&model, &gradients));
                let gradients = (self.collect)(gradients, &model);
                model = optimizer.step((self.rate)(step), model, gradients);
                let report =
                    monitor.as_mut().and_then(|monitor| monitor.after_update(&model, (self.rate)(step)));
                reports.extend(report.map(|report| (step, report)));
            }
            (
                params::values(&model.valid()).iter().map(|(_, value)| stats::fingerprint(value)).collect(),
                reports,
            )
        })
    }

    fn watch(&self, recipe: Recipe) -> (usize, Report) {
        let (_, mut reports) = self.run(Some(Monitor::new(recipe)), 40);
        assert_eq!(reports.len(), 1);
        reports.remove(0)
    }
}

type Encoder = (TransformerEncoder, BatchNorm);

fn encoder(device: &Device) -> Encoder {
    (TransformerEncoderConfig::new(8, 16, 2, 2).init(device), BatchNormConfig::new(4).init(device))
}

fn encoder_loss((encoder, norm): &Encoder, rng: &mut Rng, device: &Device) -> Tensor<1> {
    let [x, target] = [(); 2].map(|()| rng.normal(&[3, 4, 8], 1.0, device).into_ranked::<3>());
    (norm.forward(encoder.forward(TransformerEncoderInput::new(x))) - target).square().mean()
}

fn toy(device: &Device) -> Net {
    Toy::default().model(device)
}

fn error(forward: impl Fn(Tensor<2>) -> Tensor<2>, rng: &mut Rng, device: &Device) -> Tensor<1> {
    let x: Tensor<2> = rng.normal(&[5, 4], 1.0, device).into_ranked();
    (forward(x.clone()) - x.sin()).square().mean()
}

fn sound(net: &Net, rng: &mut Rng, device: &Device) -> Tensor<1> {
    error(|x| net.forward(x), rng, device)
}

fn everything() -> Recipe {
    Recipe::expecting(["*"])
}

#[test]
fn the_run_is_the_same_with_a_monitor() {
    let training = Loop::new(encoder, encoder_loss);
    let (watched, reports) = training.run(Some(Monitor::new(everything())), 12);
    assert_eq!(watched, training.run(None, 12).0);
    let [(8, report)] = &reports[..] else { panic!("{reports:?}") };
    report.assert_passed();
    assert_eq!(report.cells()[0].params_with(Verdict::Inert).len(), 2);
    assert!(report.to_string().contains("suspected of being inert: 2, first `0.layers.0.mha.key.bias`"));
    assert_eq!(training.watch(everything().inert(["key.bias"], "softmax")).0, 2);
}

#[test]
fn what_is_declared_inert_may_wait_behind_a_zero() {
    let build = |device: &Device| {
        let (mut encoder, norm) = encoder(device);
        let output = &mut encoder.layers[0].mha.output;
        output.weight = zeroed(output.weight.clone());
        (encoder, norm)
    };
    let (_, report) = Loop::new(build, encoder_loss).watch(everything().inert(["key.bias"], "softmax"));
    report.assert_passed();
    assert_eq!(report.cells()[0].params_with(Verdict::Inert).len(), 2);
}

#[rstest]
#[case::sound("key.bias", &[])]
#[case::stale("value.bias", &[(Verdict::StaleExemption, &["value.bias"][..])])]
fn what_is_declared_inert_is_judged_in_half_precision(
    #[case] pattern: &str,
    #[case] findings: &[(Verdict, &[&str])],
) {
    let build = |device: &Device| params::cast(MultiHeadAttentionConfig::new(8, 2).init(device), DType::BF16);
    let loss = |attention: &MultiHeadAttention, rng: &mut Rng, device: &Device| {
        let [x, target] =
            [(); 2].map(|()| rng.normal(&[3, 4, 8], 1.0, device).cast(DType::BF16).into_ranked());
        (attention.forward(MhaInput::self_attn(x)).context - target).square().mean()
    };
    let training = Loop { rate: |_| 1e-2, ..Loop::new(build, loss) };
    let (_, report) = training.watch(everything().inert([pattern], "softmax"));
    assert_findings(&report.cells()[0], findings);
}

#[test]
fn in_f32_even_a_small_gradient_shows_that_it_is_not_inert() {
    let loss = |net: &Net, rng: &mut Rng, device: &Device| {
        error(|x| net.middle(x), rng, device) * 1e3
            + error(|x| net.head.forward(net.stem.forward(x)), rng, device)
    };
    let (_, report) = Loop::new(toy, loss).watch(everything().inert(["stem.bias"], "mistaken"));
    assert_findings(&report.cells()[0], &[(Verdict::StaleExemption, &["stem.bias"])]);
}

#[test]
fn burns_own_adapters_pass_and_are_gated() {
    let adapted = |device: &Device| encoder(device).freeze().apply_lora(BurnLora::new(2, 2.0));
    let (step, report) = Loop::new(adapted, encoder_loss).watch(Recipe::expecting(["lora"]));
    let cell = &report.cells()[0];
    assert_eq!(
        (step, cell.status(), cell.updated(), cell.trainable()),
        (3, Status::Pass, 24, 24),
        "{report}"
    );
    assert_eq!(cell.params_with(Verdict::Gated).len(), 12);
}

#[test]
fn burns_own_adapters_leave_a_batch_norm_drifting() {
    let adapted = |device: &Device| encoder(device).apply_lora(BurnLora::new(2, 2.0));
    let (_, report) = Loop::new(adapted, encoder_loss).watch(Recipe::expecting(["lora"]));
    assert_findings(&report.cells()[0], &[(Verdict::FrozenMoved, &["1.running_mean", "1.running_var"])]);
}

#[test]
fn burns_own_adapters_behind_a_cut_are_found() {
    let cut = |net: &Net, rng: &mut Rng, device: &Device| {
        error(|x| net.head.forward(net.features(x).detach()), rng, device)
    };
    let (_, report) = Loop::new(|device| toy(device).apply_lora(BurnLora::new(2, 2.0)), cut)
        .watch(Recipe::expecting(["lora"]));
    assert!(report.to_string().contains("    all 2 under `stem`\n    all 2 under `body`\n"), "{report}");
    assert_eq!(report.cells()[0].updated(), 2);
}

#[rstest]
#[case::from_zero(|step: usize| 1e-3 * (step - 1).min(4) as f64 / 4.0)]
#[case::below_the_spacing_for_long(|step: usize| 1e-3f64.min(1e-16 * 3f64.powi(step as i32)))]
fn a_warm_up_is_waited_for(#[case] rate: fn(usize) -> f64) {
    let (_, report) = Loop { rate, ..Loop::new(toy, sound) }.watch(everything());
    assert_findings(&report.cells()[0], &[]);
    assert_eq!(report.cells()[0].updated(), 6);
}

#[rstest]
#[case::zero_rate(Loop { rate: |_| 0.0, ..Loop::new(toy, sound) }, Verdict::NotApplied, ALL)]
#[case::tiny_rate(Loop { rate: |_| 1e-14, ..Loop::new(toy, sound) }, Verdict::RoundedAway, ALL)]
#[case::zero_gradient(
    Loop::new(toy, |net, rng, device| error(|x| net.head.forward(net.middle(net.stem.forward(x.clone()) * 0.0 + x)), rng, device)),
    Verdict::DecayOnly, STEM,
)]
#[case::gradients_zeroed_on_the_way(Loop { collect: zeroing_the_head, ..Loop::new(toy, sound) }, Verdict::NotApplied, HEAD)]
#[case::frozen(Loop::new(|device| { let net = toy(device); Net { stem: net.stem.no_grad(), ..net } }, sound), Verdict::Untracked, STEM)]
#[case::not_finite(
    Loop::new(toy, |net, rng, device| error(|x| net.head.forward(net.middle((net.stem.forward(x.clone()) * 0.0).sqrt() + x)), rng, device)),
    Verdict::NonFinite, STEM,
)]
fn a_fault_is_reported_within_eight_steps(
    #[case] training: Loop<Net>,
    #[case] verdict: Verdict,
    #[case] params: &[&str],
) {
    let (step, report) = training.watch(everything());
    assert_findings(&report.cells()[0], &[(verdict, params)]);
    assert!(step <= 8);
}

#[test]
fn a_tiny_gradient_behind_a_zero_start_is_not_suspected() {
    let build = |device: &Device| {
        let mut net = toy(device);
        net.head.weight = zeroed(net.head.weight);
        net
    };
    let loss = |net: &Net, rng: &mut Rng, device: &Device| {
        error(|x| net.middle(x), rng, device) * 1e5
            + error(|x| net.head.forward(net.stem.forward(x)), rng, device)
    };
    let (step, report) = Loop::new(build, loss).watch(everything());
    assert_eq!((step, report.cells()[0].params_with(Verdict::Gated)), (3, STEM.to_vec()), "{report}");
}

/// Weight decay still moves the head.
fn zeroing_the_head(gradients: Gradients, net: &Net) -> GradientsParams {
    let mut gradients = GradientsParams::from_grads(gradients, net);
    gradients.register(net.head.weight.id, Tensor::<2>::zeros([4, 4], &plain_device()));
    gradients
        .register(net.head.bias.as_ref().unwrap().id, Tensor::<1>::zeros([4], (&plain_device(), DType::F32)));
    gradients
}

#[test]
fn a_lost_gradient_does_not_wait_for_the_warm_up() {
    let cut = |net: &Net, rng: &mut Rng, device: &Device| error(|x| net.features(x), rng, device);
    let (step, report) = Loop { rate: |step| 1e-15 * step as f64, ..Loop::new(toy, cut) }.watch(everything());
    assert_findings(&report.cells()[0], &[(Verdict::NoGradient, HEAD)]);
    assert!(step == 8 && report.to_string().contains("the tensors that may move later: 4"), "{report}");
}

#[test]
fn the_declaration_is_checked_both_ways() {
    let training = Loop::new(toy, sound);
    assert_findings(
        &training.watch(Recipe::expecting(["stem", "body"])).1.cells()[0],
        &[(Verdict::FrozenMoved, HEAD)],
    );
    for pattern in ["haed", "["] {
        assert_findings(
            &training.watch(Recipe::expecting([pattern])).1.cells()[0],
            &[(Verdict::EmptySelection, &[])],
        );
    }
    let unwatched = Monitor::new(everything()).after_update(&toy(&plain_device()), 1e-3);
    assert_eq!(unwatched.unwrap().status(), Status::Fail);
}

#[test]
fn it_watches_a_trainer_too() {
    let (device, subject) = (plain_device().autodiff(), Toy::computing(Net::features));
    let net = seeded(0, &device, || params::replica(&toy(&device), &device));
    let mut trainer = Trainer::new(&net, &device, StepConfig::new()).unwrap();
    let (mut monitor, batch) = (
        Monitor::new(everything()).patience(3),
        (Rng::new(0).normal(&[5, 4], 1.0, &device).into_ranked(), false),
    );
    let reports =
        [(); 4].map(|()| monitor.step(&mut trainer, &subject, std::slice::from_ref(&batch)).unwrap().1);
    let [None, None, Some(report), None] = &reports else { panic!("{reports:?}") };
    assert_findings(&report.cells()[0], &[(Verdict::NoGradient, HEAD)]);
}

fn plain_device() -> Device {
    gradzoo_ops::devices::from_env().unwrap().remove(0)
}

#[test]
fn a_run_that_ends_early_is_judged_on_its_rows_too() {
    let (device, subject) = (plain_device().autodiff(), Toy::computing(Net::features));
    let net = seeded(0, &device, || params::replica(&toy(&device), &device));
    let mut trainer = Trainer::new(&net, &device, StepConfig::new()).unwrap();
    let mut monitor = Monitor::new(everything().only_rows("body.weight", [0]));
    let batch = [(Rng::new(0).normal(&[5, 4], 1.0, &device).into_ranked(), false)];
    assert!((0..3).all(|_| monitor.step(&mut trainer, &subject, &batch).unwrap().1.is_none()));
    let report = monitor.finish(trainer.model()).unwrap();
    assert_findings(
        &report.cells()[0],
        &[(Verdict::NoGradient, HEAD), (Verdict::FrozenMoved, &["body.weight"])],
    );
}
