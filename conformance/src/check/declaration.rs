//! A recipe's patterns, resolved against a model.

use std::collections::{BTreeSet, HashMap, HashSet};

use burn::module::Module;
use burn::tensor::{Int, Tensor, TensorData};
use gradzoo_ops::params::{self, ParamInfo};
use gradzoo_ops::{AnyTensor, Pattern, stats};
use gradzoo_training::TrainError;

use super::Stop;
use super::ledger::Ledger;
use crate::report::Exempted;
use crate::{Finding, Recipe, Verdict};

pub(super) struct Declaration {
    /// Every parameter in field order, without the running statistics.
    pub(super) params: Vec<ParamInfo>,
    pub(super) exemptions: Vec<Exempted>,
    expected: HashSet<String>,
    /// Of the parameters in which only some rows train, the others.
    frozen_rows: HashMap<String, Vec<i64>>,
}

impl Declaration {
    pub(super) fn resolve<M: Module>(recipe: &Recipe, model: &M) -> Result<Self, Stop> {
        let buffers = params::buffer_names(model);
        let mut params = params::layout(model);
        params.retain(|param| !buffers.contains(&param.name));
        let all: BTreeSet<_> = params.iter().map(|param| param.name.clone()).collect();
        let mut expected = select(&recipe.expected, &all, "parameter")?;

        let mut exemptions = Vec::new();
        for exemption in &recipe.exemptions {
            let params = match recipe.is_adapted {
                true => &select(&exemption.patterns, &all, "parameter")? & &expected,
                false => select(&exemption.patterns, &expected, "parameter that is expected to train")?,
            };
            if exemption.verdict == Verdict::Frozen {
                expected.retain(|name| !params.contains(name));
            }
            exemptions.push(Exempted {
                verdict: exemption.verdict,
                reason: exemption.reason.clone(),
                params,
            });
        }
        if expected.is_empty() {
            return Err(Stop::Fail(Finding::of_cell(
                Verdict::EmptySelection,
                "nothing is expected to train",
            )));
        }
        let mut frozen_rows = HashMap::new();
        for (pattern, rows) in &recipe.rows {
            let selected =
                select(std::slice::from_ref(pattern), &expected, "parameter that is expected to train")?;
            for param in params.iter().filter(|param| selected.contains(&param.name)) {
                if let Some(row) = rows.iter().find(|&&row| row >= param.shape[0]) {
                    return Err(TrainError::setting(
                        "`only_rows`",
                        "rows that the parameter has",
                        format!("row {row} of `{}`", param.name),
                    )
                    .into());
                }
                let others = (0..param.shape[0]).filter(|row| !rows.contains(row));
                frozen_rows.insert(param.name.clone(), others.map(|row| row as i64).collect());
            }
        }
        Ok(Self { params, exemptions, expected: expected.into_iter().collect(), frozen_rows })
    }

    /// The hash of those rows of a parameter that must not move, if there are any.
    pub(super) fn frozen_rows(&self, name: &str, value: &AnyTensor) -> Option<u128> {
        let (rows, shape) = (self.frozen_rows.get(name).filter(|rows| !rows.is_empty())?, value.shape());
        let table =
            value.without_autodiff().reshape(&[shape[0], shape[1..].iter().product()]).into_ranked::<2>();
        let rows = Tensor::<1, Int>::from_data(TensorData::new(rows.clone(), [rows.len()]), &table.device());
        Some(stats::fingerprint(&table.select(0, rows).into()))
    }

    /// The parameters that should train.
    pub(super) fn expected(&self) -> impl Iterator<Item = &ParamInfo> {
        self.params.iter().filter(|param| self.expects(&param.name))
    }

    pub(super) fn expects(&self, name: &str) -> bool {
        self.expected.contains(name)
    }

    /// The exemptions of one kind.
    pub(super) fn exempted(&self, verdict: Verdict) -> impl Iterator<Item = &Exempted> {
        self.exemptions.iter().filter(move |exemption| exemption.verdict == verdict)
    }

    pub(super) fn is_exempt(&self, name: &str, verdict: Verdict) -> bool {
        self.exempted(verdict).any(|exemption| exemption.params.contains(name))
    }

    /// Whether the parameter is exempt on batches that meet `condition`.
    pub(super) fn excuses(&self, name: &str, condition: &str) -> bool {
        self.exempted(Verdict::Conditional)
            .any(|exemption| exemption.reason == condition && exemption.params.contains(name))
    }

    /// Judges what shows before any step. It returns the trainable parameters that share no id, which can run.
    pub(super) fn check_leaves<M: Module>(&self, model: &M, ledger: &mut Ledger) -> BTreeSet<String> {
        let trainable = params::values(model).into_iter().filter(|(_, value)| value.is_trainable());
        let mut trainable: BTreeSet<_> = trainable.map(|(name, _)| name).collect();
        for param in self.expected().filter(|param| !trainable.contains(&param.name)) {
            ledger.fail(&param.name, Verdict::Untracked, "expected to train, but not a trainable leaf");
        }
        let mut owners: HashMap<_, Vec<_>> = HashMap::new();
        for param in self.params.iter().filter(|param| trainable.contains(&param.name)) {
            owners.entry(param.id).or_default().push(&param.name);
        }
        for name in owners.into_values().filter(|names| names.len() > 1).flatten() {
            ledger.fail(name, Verdict::SharedId, "another trainable parameter has the same id");
            trainable.remove(name);
        }
        trainable
    }
}

fn select(patterns: &[String], names: &BTreeSet<String>, kind: &str) -> Result<BTreeSet<String>, Stop> {
    let mut selected = BTreeSet::new();
    for text in patterns {
        let pattern = Pattern::new(text).map_err(TrainError::from)?;
        let mut matches = names.iter().filter(|name| pattern.matches(name)).cloned().peekable();
        if matches.peek().is_none() {
            let detail = format!("the pattern `{text}` matches no {kind}");
            return Err(Stop::Fail(Finding::of_cell(Verdict::EmptySelection, detail)));
        }
        selected.extend(matches);
    }
    Ok(selected)
}
