//! Sound numbers, of which each test changes a few.

use gradzoo_verdicts::facts::{Facts, Reach};
use gradzoo_verdicts::observation::{Effect, Observation, Signal, Stage, StepObservation, Update};
use gradzoo_verdicts::{CellReport, Declaration, Exemption, Judge, Param, Role, Status, Verdict};

/// The tensor that a table is about.
pub(crate) const NAME: &str = "layer.weight";
/// A tensor beside it that always trains, so that a cell without a failure is a pass.
pub(crate) const PARTNER: &str = "partner.weight";
pub(crate) const CONDITION: &str = "the audio is dropped";

pub(crate) fn param(name: &str, shape: &[usize], role: Role) -> Param {
    Param::new(name, shape, role)
}

pub(crate) fn exemption(verdict: Verdict, pattern: &str) -> Exemption {
    Exemption { verdict, patterns: vec![pattern.to_owned()], reason: CONDITION.to_owned() }
}

pub(crate) fn update(effect: Effect) -> Update {
    let has_changed = matches!(effect, Effect::Moved | Effect::LikeDecay(..));
    Update {
        is_finite: true,
        has_changed,
        only_shrinks: false,
        is_overdue: false,
        effect,
        size: None,
        agreement: None,
        agreement_of_change: None,
        agreement_of_turn: None,
    }
}

pub(crate) fn seen(signal: Signal, effect: Effect) -> Observation {
    Observation { signal, update: Some(update(effect)), ..Observation::default() }
}

pub(crate) fn moved() -> Observation {
    seen(Signal::Real, Effect::Moved)
}

pub(crate) fn still(signal: Signal) -> Observation {
    seen(signal, Effect::None)
}

pub(crate) fn under_condition() -> Stage {
    Stage::Condition(CONDITION.to_owned())
}

/// Every index of this shape, but for the `dead` ones of one axis.
pub(crate) fn all_but(shape: &[usize], axis: usize, dead: impl IntoIterator<Item = usize>) -> Reach {
    let mut axes: Vec<_> = shape.iter().map(|&size| vec![true; size]).collect();
    for index in dead {
        axes[axis][index] = false;
    }
    Reach::Part(axes)
}

/// A judge of one tensor and its partner.
#[derive(Clone)]
pub(crate) struct Table {
    pub(crate) judge: Judge,
}

impl Table {
    pub(crate) fn declared(declaration: &Declaration, shape: &[usize], role: Role) -> Self {
        let params = vec![param(NAME, shape, role), param(PARTNER, &[4, 4], Role::Other)];
        Self { judge: Judge::new(declaration.resolve(params).unwrap()) }
    }

    pub(crate) fn of(shape: &[usize], role: Role) -> Self {
        Self::declared(&Declaration::expecting(["*"]), shape, role)
    }

    pub(crate) fn matrix() -> Self {
        Self::of(&[8, 48], Role::Layer { input_axis: 0 })
    }

    pub(crate) fn vector() -> Self {
        Self::of(&[48], Role::Other)
    }

    pub(crate) fn exempt(verdict: Verdict) -> Self {
        let mut declaration = Declaration::expecting(["*"]);
        declaration.exemptions.push(exemption(verdict, NAME));
        Self::declared(&declaration, &[8, 48], Role::Layer { input_axis: 0 })
    }

    pub(crate) fn frozen() -> Self {
        Self::declared(&Declaration::expecting([PARTNER]), &[8, 48], Role::Other).partners_step()
    }

    pub(crate) fn sound() -> Self {
        Self::matrix().primed(moved())
    }

    pub(crate) fn step(mut self, stage: Stage, observation: Observation) -> Self {
        let mut step = StepObservation::new(stage);
        step.params = vec![(NAME.to_owned(), observation), (PARTNER.to_owned(), moved())];
        self.judge.observe(step);
        self
    }

    pub(crate) fn steps(mut self, count: usize, stage: Stage, observation: Observation) -> Self {
        for _ in 0..count {
            self = self.step(stage.clone(), observation.clone());
        }
        self
    }

    pub(crate) fn primed(self, observation: Observation) -> Self {
        self.step(Stage::Primed, observation)
    }

    pub(crate) fn live(self, observation: Observation) -> Self {
        self.step(Stage::Live, observation)
    }

    /// A step in which only the partner is watched.
    pub(crate) fn partners_step(mut self) -> Self {
        let mut step = StepObservation::new(Stage::Primed);
        step.params.push((PARTNER.to_owned(), moved()));
        self.judge.observe(step);
        self
    }

    pub(crate) fn facts(mut self, learn: impl FnOnce(&mut Facts)) -> Self {
        self.judge.learn(NAME, learn);
        self
    }

    pub(crate) fn report(&self) -> CellReport {
        self.judge.report("table")
    }

    /// Asserts that the cell has this finding and no other, and that it names only the tensor.
    #[track_caller]
    pub(crate) fn fails(&self, verdict: Verdict) {
        let report = self.report();
        assert_eq!((report.status(), kinds(&report)), (Status::Fail, vec![verdict]), "{report}");
        assert_eq!(report.findings()[0].params(), [NAME]);
        assert_eq!(report.params_with(verdict), [NAME]);
        assert!(!report.findings()[0].causes().is_empty(), "{verdict} has no advice");
    }

    /// Asserts that the whole run has this finding, and nothing else fails.
    #[track_caller]
    pub(crate) fn run_fails(&self, verdict: Verdict) {
        let report = self.report();
        assert_eq!((report.status(), kinds(&report)), (Status::Fail, vec![verdict]), "{report}");
        assert!(self.judge.failures().is_empty() && !self.judge.is_clean());
        assert!(!report.findings()[0].causes().is_empty(), "{verdict} has no advice");
    }

    #[track_caller]
    pub(crate) fn passes_as(&self, verdict: Verdict) {
        let report = self.report();
        assert_eq!(report.status(), Status::Pass, "{report}");
        assert!(report.params_with(verdict).contains(&NAME), "{report}");
    }

    #[track_caller]
    pub(crate) fn passes(&self) {
        self.passes_as(Verdict::Updated);
    }

    pub(crate) fn detail(&self) -> String {
        self.report().findings()[0].detail().to_owned()
    }

    pub(crate) fn exemption_line(&self) -> Option<String> {
        self.report().findings()[0].exemption().map(str::to_owned)
    }

    /// What the report lists as not checked.
    pub(crate) fn unchecked(&self) -> String {
        gradzoo_verdicts::Report::new(vec![self.report()]).unchecked().join("\n")
    }
}

fn kinds(report: &CellReport) -> Vec<Verdict> {
    report.findings().iter().map(|finding| finding.kind()).collect()
}
