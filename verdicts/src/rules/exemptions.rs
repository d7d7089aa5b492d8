//! Is its exemption still true? One that has outlived its reason would hide the next fault in that place.

use std::collections::HashMap;

use super::answer::{Advice, Answer, Failure, Need, fail};
use super::case::Case;
use crate::facts::{Facts, Fit, Reach};
use crate::observation::{Signal, Stage};
use crate::{Scope, Verdict, names};

pub(super) const ADVICE: &[Advice] = &[Advice {
    verdict: Verdict::StaleExemption,
    cause: "the model has changed since the exemption was written",
    fix: "remove or narrow the exemption",
}];

pub(super) fn judge(case: &Case<'_>) -> Answer {
    let stale = |detail| fail(Verdict::StaleExemption, detail);
    if case.facts.was_reached && case.param.is_exempt(Verdict::Frozen) {
        return stale("declared unreachable, but the loss reaches it");
    }
    if case.param.is_exempt(Verdict::Inert) && case.history.iter().any(|seen| seen.has_moved()) {
        return stale("declared inert, but it trains");
    }
    for seen in case.history {
        let Stage::Condition(condition) = &seen.stage else { continue };
        let norm = seen.observation.ranks.last().and_then(|local| local.norm);
        if case.param.is_excused(condition) && norm.is_some_and(|norm| norm != 0.0) {
            return stale("declared conditional, but it has a gradient under that condition");
        }
    }
    // One step may not show that it trains after all.
    if case.is_live() && case.param.is_exempt(Verdict::Inert) && case.best_signal() == Signal::Real {
        return Answer::Undecided(Need::Steps, None);
    }
    match case.idle_exemption {
        Some(Verdict::Masked) => stale("declared masked, but the loss reaches all of it"),
        Some(Verdict::Surrogate) => stale("declared a surrogate, but its gradient is the slope of the loss"),
        Some(_) => {
            let failure = Failure::new(Verdict::StaleExemption, "declared averaged, but it never moved");
            Answer::Suspect(Need::Steps, failure.unless_warming_up())
        }
        None => Answer::Pass,
    }
}

/// The parameters under an exemption that none of them needs, each with its kind.
///
/// These three name whole modules, of which some tensors may well be ordinary.
pub(crate) fn idle<'a>(scope: &'a Scope, facts: impl Fn(usize) -> &'a Facts) -> HashMap<&'a str, Verdict> {
    let mut idle = HashMap::new();
    for exemption in &scope.exemptions {
        let is_ordinary = |facts: &Facts| match exemption.verdict {
            Verdict::Masked => !scope.is_adapted && facts.reach == Some(Reach::Whole),
            Verdict::Surrogate => !scope.is_adapted && facts.slope.is_some_and(|own| own.fit() == Fit::Exact),
            Verdict::Averaged => facts.has_changed == Some(false),
            _ => false,
        };
        let mut places = exemption.params.iter().filter_map(|name| scope.place(name));
        if places.all(|place| is_ordinary(facts(place))) {
            idle.extend(exemption.params.iter().map(|name| (name.as_str(), exemption.verdict)));
        }
    }
    idle
}

/// The call that declares the tensors `meant` as a design, if a few patterns can name them among their `peers`.
pub(crate) fn line<'a>(
    kind: Verdict,
    meant: &[&'a str],
    peers: impl Iterator<Item = &'a str>,
) -> Option<String> {
    const MOST_PATTERNS: usize = 12;
    const LAYER_FIELDS: [&str; 6] = [".weight", ".bias", ".gamma", ".beta", ".running_mean", ".running_var"];
    let method = match kind {
        Verdict::Frozen => "unreachable".to_owned(),
        other => other.to_string(),
    };
    let peers: Vec<_> = peers.collect();
    let mut paths = names::highest_modules(meant, peers.iter().copied());
    if matches!(kind, Verdict::Masked | Verdict::Surrogate | Verdict::Averaged | Verdict::Staged) {
        // The name of a layer serves its adapters too.
        let is_of_a_layer = |path: &str| LAYER_FIELDS.iter().any(|field| path.ends_with(field));
        for path in paths.iter_mut().filter(|path| is_of_a_layer(path)) {
            *path = names::layer_of(path);
        }
        paths.dedup();
    }
    if paths.len() > MOST_PATTERNS {
        return None;
    }
    let pattern = |path: &&str| {
        let inside = format!(".{path}.");
        let occurs_elsewhere = peers.iter().any(|name| format!("{name}.").contains(&inside));
        if occurs_elsewhere { format!("^{path}") } else { (*path).to_owned() }
    };
    let patterns: Vec<_> = paths.iter().map(pattern).collect();
    Some(format!(".{method}({patterns:?}, \"why\")"))
}
