//! Planting a fault, and what the gate must then say.

use std::collections::BTreeSet;

use burn::tensor::Device;
use gradzoo_conformance::{CellReport, Status, Verdict};
use gradzoo_ops::{Rng, params};

use crate::layers::{Flaw, Kind};
use crate::network::{Blueprint, Descent, Head, Mistake};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum FaultKind {
    DetachedOutput,
    DetachedResidual,
    DetachedPart,
    DetachedTiedHead,
    ScaledBackward,
    UnusedPart,
    ShutOutExpert,
    NeverCalled,
    TimesZero,
    TwoZeros,
    Cloned,
    FrozenByAccident,
    TrainsUndeclared,
    NormDrifts,
    Unlisted,
    Bypassed,
    NanRow,
    MixesSamples,
    SeesTheFuture,
    Climbs,
    Shifts,
    Skips,
}

pub(crate) const KINDS: [FaultKind; 22] = {
    use FaultKind::*;
    [
        DetachedOutput,
        DetachedResidual,
        DetachedPart,
        DetachedTiedHead,
        ScaledBackward,
        UnusedPart,
        ShutOutExpert,
        NeverCalled,
        TimesZero,
        TwoZeros,
        Cloned,
        FrozenByAccident,
        TrainsUndeclared,
        NormDrifts,
        Unlisted,
        Bypassed,
        NanRow,
        MixesSamples,
        SeesTheFuture,
        Climbs,
        Shifts,
        Skips,
    ]
};

pub(crate) struct Plant {
    pub(crate) kind: FaultKind,
    pub(crate) sound: Blueprint,
    pub(crate) faulty: Blueprint,
    /// The layer that has the fault.
    place: usize,
    /// Each tensor's name and shape.
    tensors: Vec<(String, Vec<usize>)>,
}

/// What a report must say.
#[derive(Default)]
struct Expectation {
    verdicts: Vec<Verdict>,
    /// These must be named with one of the verdicts.
    named: BTreeSet<String>,
    /// The fault may harm these too. Nothing else may be named.
    harmed: BTreeSet<String>,
    /// The report's details or causes must have this.
    text: String,
}

impl Plant {
    pub(crate) fn random(rng: &mut Rng) -> Self {
        let (kind, mut sound) = (KINDS[rng.below(KINDS.len())], Blueprint::random(rng));
        let place = rng.below(sound.layers.len());
        make_room(kind, &mut sound, place, rng);
        let layout = params::layout(&sound.build(&Device::flex()));
        let tensors: Vec<_> = layout.into_iter().map(|param| (param.name, param.shape)).collect();
        if matches!(kind, FaultKind::Climbs | FaultKind::Shifts | FaultKind::Skips) {
            sound.descent =
                Some(Descent { shape: tensors[rng.below(tensors.len())].1.clone(), mistake: None });
        }
        let faulty = spoil(kind, sound.clone(), place, rng);
        Self { kind, sound, faulty, place, tensors }
    }

    pub(crate) fn needs_blocks(&self) -> bool {
        self.kind == FaultKind::Bypassed
    }

    pub(crate) fn verify(&self, cell: &CellReport) -> Result<(), String> {
        let Expectation { verdicts, named, harmed, text } = self.expectation();
        let (mut found, mut said) = (BTreeSet::new(), String::new());
        let mut is_caught = false;
        for finding in cell.findings() {
            if let Some(innocent) =
                finding.params().iter().find(|name| !named.contains(*name) && !harmed.contains(*name))
            {
                return Err(format!("`{innocent}` is blamed"));
            }
            if verdicts.contains(&finding.kind()) {
                is_caught = true;
                found.extend(finding.params().iter().cloned());
                said.extend(finding.causes().iter().map(|cause| cause.cause()).chain([finding.detail()]));
            } else if finding.params().is_empty() {
                return Err(format!("{} is beside the point", finding.kind()));
            }
        }
        if cell.status() != Status::Fail || !is_caught {
            return Err(format!("it is not caught as {verdicts:?}"));
        }
        // A bias that cancels has nothing to lose.
        let inert = cell.params_with(Verdict::Inert);
        if let Some(missed) = named.difference(&found).find(|name| !inert.contains(&name.as_str())) {
            return Err(format!("`{missed}` is not named"));
        }
        if said.contains(&text) { Ok(()) } else { Err(format!("it does not say \"{text}\"")) }
    }

    fn expectation(&self) -> Expectation {
        use Verdict::*;
        let layer = format!("layers.{}.", self.place);
        let own = |part: &str| self.weights(|name, _| name.starts_with(&format!("{layer}{part}")));
        let exactly = |verdicts: &[Verdict], named| Expectation {
            verdicts: verdicts.to_vec(),
            named,
            ..Expectation::default()
        };
        let list = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
        let earlier = self.weights(|name, _| {
            name.starts_with("table")
                || (0..self.place).any(|index| name.starts_with(&format!("layers.{index}.")))
        });
        let with_earlier = |expectation| Expectation { harmed: &earlier | &own(""), ..expectation };
        let saying = |text: String, expectation| Expectation { text, ..expectation };
        let (width, spec) = (self.sound.width, self.faulty.layers[self.place]);
        match (self.kind, spec.flaw) {
            (FaultKind::DetachedOutput, _) => with_earlier(exactly(&[NoGradient], own(""))),
            (FaultKind::DetachedResidual, _) => {
                let before =
                    self.place.checked_sub(1).map_or("table".to_owned(), |index| format!("layers.{index}"));
                let expectation = Expectation {
                    harmed: earlier.clone(),
                    ..exactly(&[WrongGradient], list(&["table.weight"]))
                };
                saying(format!("after `{before}"), expectation)
            }
            (FaultKind::DetachedPart, _) => saying(
                format!("after `{layer}first`"),
                with_earlier(exactly(&[WrongGradient], own("first.weight"))),
            ),
            (FaultKind::DetachedTiedHead, _) => exactly(&[WrongGradient], list(&["table.weight"])),
            (FaultKind::ScaledBackward, _) => saying(
                format!("after `layers.{}", self.place),
                with_earlier(exactly(&[WrongGradient], BTreeSet::new())),
            ),
            (_, Some(Flaw::UnusedPart(part))) => saying(
                format!("{}..{} of", part * width, (part + 1) * width),
                exactly(&[PartlyTrained], own("first")),
            ),
            (_, Some(Flaw::ShutOutExpert(index))) if spec.kind == Kind::Stacked => {
                saying(format!("{index}..{} of", index + 1), exactly(&[PartlyTrained], own("stack")))
            }
            (_, Some(Flaw::ShutOutExpert(index))) => {
                exactly(&[NoGradient], own(&format!("experts.{index}.")))
            }
            (FaultKind::NeverCalled, _) => exactly(&[NoGradient], own("")),
            (FaultKind::TimesZero, _) => exactly(&[DecayOnly, ZeroGradient, NoGradient], own("")),
            (FaultKind::TwoZeros, _) => Expectation {
                harmed: own(""),
                ..exactly(&[ZeroGradient], &own("first") | &own("second.weight"))
            },
            (FaultKind::Cloned, _) => exactly(&[SharedId], own("")),
            (FaultKind::FrozenByAccident, _) => exactly(&[Untracked], own("")),
            (FaultKind::TrainsUndeclared, _) => {
                let harmed = self.names(|name, _| name.starts_with(&layer));
                let sure = self.weights(|name, _| name.starts_with(&layer) && !name.contains(".experts."));
                Expectation { harmed, ..exactly(&[FrozenMoved], sure) }
            }
            (FaultKind::NormDrifts, _) => exactly(
                &[FrozenMoved],
                self.names(|name, _| name.starts_with(&layer) && name.contains("running")),
            ),
            (FaultKind::Unlisted, _) => exactly(&[Unlisted], list(&["unlisted.weight", "unlisted.bias"])),
            (FaultKind::Bypassed, _) => {
                saying(format!("`layers.{}`", self.place), exactly(&[NoRecomputation], BTreeSet::new()))
            }
            (FaultKind::NanRow, _) => exactly(&[NonFinite], list(&["table.weight"])),
            (FaultKind::MixesSamples, _) => exactly(&[BatchMixing], BTreeSet::new()),
            (FaultKind::SeesTheFuture, _) => exactly(&[FutureLeak], BTreeSet::new()),
            _ => {
                let shaped = self.weights(|_, shape| self.sound.descent.as_ref().unwrap().shape == shape);
                exactly(&[if self.kind == FaultKind::Skips { NotApplied } else { Uphill }], shaped)
            }
        }
    }

    fn names(&self, selected: impl Fn(&str, &[usize]) -> bool) -> BTreeSet<String> {
        self.tensors
            .iter()
            .filter(|(name, shape)| selected(name, shape))
            .map(|(name, _)| name.clone())
            .collect()
    }

    fn weights(&self, selected: impl Fn(&str, &[usize]) -> bool) -> BTreeSet<String> {
        self.names(|name, shape| selected(name, shape) && !name.contains("running"))
    }
}

/// Gives the sound network the part that this kind of fault is planted in.
fn make_room(kind: FaultKind, sound: &mut Blueprint, place: usize, rng: &mut Rng) {
    if kind == FaultKind::SeesTheFuture {
        for spec in sound.layers.iter_mut().filter(|spec| spec.kind == Kind::GroupNorm) {
            spec.kind = Kind::LayerNorm;
        }
    }
    let spec = &mut sound.layers[place];
    match kind {
        FaultKind::DetachedPart | FaultKind::UnusedPart => {
            spec.kind = [Kind::Gated, Kind::Fused][rng.below(2)]
        }
        FaultKind::ShutOutExpert => spec.kind = [Kind::Stacked, Kind::Listed][rng.below(2)],
        FaultKind::Cloned => spec.kind = Kind::ReluMlp,
        FaultKind::TwoZeros => {
            (spec.kind, spec.has_residual) = ([Kind::ReluMlp, Kind::Gated][rng.below(2)], true)
        }
        FaultKind::DetachedResidual | FaultKind::TimesZero => spec.has_residual = true,
        FaultKind::DetachedTiedHead => sound.head = Head::Tied,
        FaultKind::Unlisted => sound.head = Head::Own,
        FaultKind::TrainsUndeclared => (spec.flaw, sound.undeclared) = (Some(Flaw::Frozen), Some(place)),
        FaultKind::NormDrifts => {
            (spec.kind, spec.flaw, sound.undeclared) = (Kind::BatchNorm, Some(Flaw::Frozen), Some(place));
        }
        _ => {}
    }
}

fn spoil(kind: FaultKind, mut blueprint: Blueprint, place: usize, rng: &mut Rng) -> Blueprint {
    let spec = &mut blueprint.layers[place];
    let part = rng.below(if spec.kind == Kind::Fused { 3 } else { 2 });
    let mut err = |mistake| blueprint.descent.as_mut().unwrap().mistake = Some(mistake);
    match kind {
        FaultKind::DetachedOutput => spec.flaw = Some(Flaw::DetachedOutput),
        FaultKind::DetachedResidual => spec.flaw = Some(Flaw::DetachedResidual),
        FaultKind::DetachedPart => spec.flaw = Some(Flaw::DetachedPart(part)),
        FaultKind::DetachedTiedHead => blueprint.head = Head::TiedAndDetached,
        FaultKind::ScaledBackward => spec.flaw = Some(Flaw::ScaledBackward([-1.0, 0.5, 2.0][rng.below(3)])),
        FaultKind::UnusedPart => spec.flaw = Some(Flaw::UnusedPart(part)),
        FaultKind::ShutOutExpert => spec.flaw = Some(Flaw::ShutOutExpert(rng.below(spec.experts))),
        FaultKind::NeverCalled => spec.flaw = Some(Flaw::NeverCalled),
        FaultKind::TimesZero => spec.flaw = Some(Flaw::TimesZero),
        FaultKind::TwoZeros => spec.flaw = Some(Flaw::TwoZeros),
        FaultKind::Cloned => spec.flaw = Some(Flaw::Cloned),
        FaultKind::FrozenByAccident | FaultKind::NormDrifts => spec.flaw = Some(Flaw::NoGrad),
        FaultKind::TrainsUndeclared => spec.flaw = None,
        FaultKind::Unlisted => blueprint.head = Head::Unlisted,
        FaultKind::Bypassed => spec.flaw = Some(Flaw::Bypassed),
        FaultKind::NanRow => blueprint.has_nan_row = true,
        FaultKind::MixesSamples => spec.flaw = Some(Flaw::MixesSamples),
        FaultKind::SeesTheFuture => spec.flaw = Some(Flaw::SeesTheFuture),
        FaultKind::Climbs => err(Mistake::Climbs),
        FaultKind::Shifts => err(Mistake::Shifts),
        FaultKind::Skips => err(Mistake::Skips),
    }
    blueprint
}
