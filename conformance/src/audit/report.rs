//! The result of an audit.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;

use gradzoo_ops::files::{FileError, write_atomically};
use serde::Serialize;

use gradzoo_verdicts::line_of_text;
use gradzoo_verdicts::names::{describe, grouped, paths};

/// The version of the JSON form.
const SCHEMA: u32 = 1;

/// What an audit says about a tensor. It displays, and is stored, in kebab case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum State {
    /// It holds an infinity or a NaN.
    NonFinite,
    /// It is an adapter's up matrix and still zero, so the adapter does nothing.
    ZeroUp,
    /// It is another matrix or kernel, and all zeros.
    ZeroMatrix,
    /// It should have moved and did not.
    NotMoved,
    /// It only shrank, as by weight decay.
    DecayOnly,
    /// It changed although no pattern says that it should.
    FrozenMoved,
    /// It should have moved, but one side lacks it or has another shape.
    Missing,
    /// One side lacks it or has another shape, and no pattern asks for it.
    Unmatched,
    /// It did not move, and did not have to.
    Unchanged,
    /// It moved.
    Moved,
    /// It shows nothing wrong by itself.
    Sound,
}

impl State {
    /// Whether this state fails the audit.
    pub fn is_failure(self) -> bool {
        !matches!(self, Self::Unmatched | Self::Unchanged | Self::Moved | Self::Sound)
    }

    fn meaning(self) -> Option<&'static str> {
        Some(match self {
            Self::NonFinite => "training overflowed or diverged; go back to an earlier save",
            Self::ZeroUp => {
                "these adapters never trained and have no effect; check their gradients under checkpointing"
            }
            Self::ZeroMatrix => {
                "a layer that starts at zero never trained, or its weights were lost in saving"
            }
            Self::NotMoved => {
                "they got no gradient, the optimizer lacked them, or their updates rounded away"
            }
            Self::DecayOnly => {
                "weight decay shrank them and nothing else moved them, so their gradient was zero"
            }
            Self::FrozenMoved => "they were not frozen, or the patterns leave them out",
            Self::Missing => "they cannot be compared, since one side lacks them or has another shape",
            Self::Unmatched | Self::Unchanged | Self::Moved | Self::Sound => return None,
        })
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The state of every tensor. It displays as the text for a terminal, and with `{:#}` lists each failed tensor too.
#[derive(Clone, Debug)]
pub struct Audit {
    states: Vec<(String, State)>,
    is_comparison: bool,
}

impl Audit {
    pub(super) fn new(states: Vec<(String, State)>, is_comparison: bool) -> Self {
        Self { states, is_comparison }
    }

    /// Whether no tensor has a failing state.
    pub fn passed(&self) -> bool {
        self.states.iter().all(|(_, state)| !state.is_failure())
    }

    /// The names of the tensors in this state, sorted.
    pub fn tensors_with(&self, state: State) -> Vec<&str> {
        self.states.iter().filter(|(_, own)| *own == state).map(|(name, _)| name.as_str()).collect()
    }

    /// Writes the JSON form, atomically.
    pub fn save(&self, path: &Path) -> Result<(), FileError> {
        let entry = |state: State| serde_json::json!({"kind": state, "params": self.tensors_with(state)});
        let (findings, others): (Vec<_>, Vec<_>) =
            self.present().into_iter().partition(|state| state.is_failure());
        let json = serde_json::json!({
            "schema": SCHEMA,
            "status": if self.passed() { "pass" } else { "fail" },
            "findings": Vec::from_iter(findings.into_iter().map(entry)),
            "others": Vec::from_iter(others.into_iter().map(entry)),
        });
        let mut json =
            serde_json::to_vec_pretty(&json).map_err(|error| FileError::write(path, error.into()))?;
        json.push(b'\n');
        write_atomically(path, &json)
    }

    fn present(&self) -> BTreeSet<State> {
        self.states.iter().map(|(_, state)| *state).collect()
    }
}

/// Which part of a diffusion model a tensor is in, if its name tells.
fn component(name: &str) -> Option<&'static str> {
    let has =
        |wanted: &[&str]| paths(name).any(|path| wanted.contains(&path.rsplit('.').next().unwrap_or(path)));
    if has(&["text_encoder_2", "lora_te2"]) {
        Some("the second text encoder")
    } else if has(&["text_encoder", "text_model", "lora_te", "lora_te1"]) {
        Some("the text encoder")
    } else {
        has(&["unet", "lora_unet", "down_blocks", "mid_block", "up_blocks"]).then_some("the UNet")
    }
}

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut totals, all_names) = (Vec::new(), f.alternate());
        for state in self.present() {
            let names = self.tensors_with(state);
            totals.push(format!("{} {state}", names.len()));
            if matches!(state, State::Moved | State::Sound) {
                continue;
            }
            let candidates = self
                .states
                .iter()
                .map(|(name, _)| name.as_str())
                .filter(|name| state != State::ZeroUp || is_up_matrix(name));
            writeln!(
                f,
                "{}  {state}: {} of {}",
                if state.is_failure() { "FAIL" } else { "note" },
                names.len(),
                candidates.clone().count()
            )?;
            for (part, names) in grouped(names.iter().copied(), |name| component(name)) {
                let place = part.map(|part| format!("in {part}: ")).unwrap_or_default();
                describe(&names, candidates.clone())
                    .iter()
                    .try_for_each(|line| line_of_text!(f, "    {place}{line}"))?;
            }
            if let Some(meaning) = state.meaning() {
                writeln!(f, "      meaning: {meaning}")?;
                names.iter().filter(|_| all_names).try_for_each(|name| line_of_text!(f, "    - {name}"))?;
            }
            writeln!(f)?;
        }
        let unchecked = if self.is_comparison {
            "whether what moved had the right gradients"
        } else {
            "whether anything moved that does not start at zero; give the weights from before training too"
        };
        writeln!(f, "not checked: {unchecked}")?;
        writeln!(f, "{}  tensors: {}", if self.passed() { "pass" } else { "FAIL" }, totals.join(", "))
    }
}

/// The factor that starts at zero: PEFT's `lora_B`, kohya's `lora_up`, or older diffusers' `up` below a `lora`.
pub(super) fn is_up_matrix(name: &str) -> bool {
    let segments: Vec<_> = name.split('.').collect();
    name.ends_with(".weight")
        && segments.windows(2).any(|pair| {
            matches!(pair[1], "lora_B" | "lora_up") || (pair[1] == "up" && pair[0].contains("lora"))
        })
}
