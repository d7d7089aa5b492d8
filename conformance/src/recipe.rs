//! The declaration of what should train.

use gradzoo_training::Techniques;

use crate::Verdict;

/// What should train, and why the rest does not. All lists are of [patterns](gradzoo_ops::Pattern).
///
/// The declaration is apart from `require_grad` and changes nothing, so a model that is frozen by accident fails.
/// Each exemption shows in the report, and fails when it is no longer true.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub(crate) expected: Vec<String>,
    pub(crate) exemptions: Vec<Exemption>,
    pub(crate) techniques: Techniques,
    pub(crate) blocks: Vec<String>,
    pub(crate) random_weights: bool,
    /// Patterns, each with the only rows that may move.
    pub(crate) rows: Vec<(String, Vec<usize>)>,
    /// Whether an exemption may name parameters that are not expected to train, as it will if only adapters are.
    pub(crate) is_adapted: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Exemption {
    /// What the parameters get as long as it holds: `inert`, `frozen` or `conditional`.
    pub(crate) verdict: Verdict,
    pub(crate) patterns: Vec<String>,
    pub(crate) reason: String,
}

fn strings(patterns: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    patterns.into_iter().map(Into::into).collect()
}

impl Recipe {
    /// Declares that exactly these parameters train.
    pub fn expecting(patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            expected: strings(patterns),
            exemptions: Vec::new(),
            techniques: Techniques::new(),
            blocks: strings(["*"]),
            random_weights: false,
            rows: Vec::new(),
            is_adapted: false,
        }
    }

    /// Sets the adapters and the trainable set that the model gets. The cell adds the checkpointing.
    pub fn techniques(self, techniques: Techniques) -> Self {
        Self { techniques, ..self }
    }

    /// Narrows the blocks that `ckpt-block` recomputes. By default it takes all that are marked.
    pub fn blocks(self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { blocks: strings(patterns), ..self }
    }

    /// Says that the weights stand in for trained ones, so frozen all-zero tensors are filled with noise.
    ///
    /// A frozen zero layer would block the gradients behind it for good, which a trained one does not.
    pub fn random_weights(self, random_weights: bool) -> Self {
        Self { random_weights, ..self }
    }

    /// Declares that only these `rows` of the expected parameters that `pattern` selects train, as when one token
    /// of an embedding does. All other rows must keep their bits. A row is an index into the first dimension.
    pub fn only_rows(mut self, pattern: impl Into<String>, rows: impl IntoIterator<Item = usize>) -> Self {
        self.rows.push((pattern.into(), rows.into_iter().collect()));
        self
    }

    /// Exempts expected parameters whose gradient is zero by algebra, such as a key bias under softmax.
    pub fn inert(self, patterns: impl IntoIterator<Item = impl Into<String>>, reason: &str) -> Self {
        self.exempt(Verdict::Inert, strings(patterns), reason)
    }

    /// Exempts expected parameters that the loss never reaches. They are frozen for the run.
    pub fn unreachable(self, patterns: impl IntoIterator<Item = impl Into<String>>, reason: &str) -> Self {
        self.exempt(Verdict::Frozen, strings(patterns), reason)
    }

    /// Exempts expected parameters that get no gradient, or a zero one, on batches that meet `condition`.
    ///
    /// The checker [asks](crate::BatchRequest::condition) for such batches too. With two ranks, one gets them
    /// while the other gets ordinary ones.
    pub fn conditional(self, patterns: impl IntoIterator<Item = impl Into<String>>, condition: &str) -> Self {
        self.exempt(Verdict::Conditional, strings(patterns), condition)
    }

    /// Also asks for batches that meet `condition`, and exempts nothing on them.
    pub fn also_when(self, condition: &str) -> Self {
        self.exempt(Verdict::Conditional, Vec::new(), condition)
    }

    /// Says that adapters train in the place of the model's own weights. An exemption may then name parameters that
    /// are not expected to train, so one list of exemptions serves the model with and without adapters.
    pub fn adapted(self, is_adapted: bool) -> Self {
        Self { is_adapted, ..self }
    }

    /// Drops every exemption and condition, to see what fails without them.
    pub fn without_exemptions(self) -> Self {
        Self { exemptions: Vec::new(), ..self }
    }

    fn exempt(mut self, verdict: Verdict, patterns: Vec<String>, reason: &str) -> Self {
        self.exemptions.push(Exemption { verdict, patterns, reason: reason.to_owned() });
        self
    }
}
