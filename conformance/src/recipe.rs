//! The declaration of what should train.

use gradzoo_training::Techniques;
use gradzoo_verdicts::{Declaration, Exemption, Verdict};

/// What should train, and why the rest does not. All lists are of [patterns](gradzoo_ops::Pattern).
///
/// The declaration is apart from `require_grad` and changes nothing, so a model that is frozen by accident fails.
/// Each exemption shows in the report, and fails when it is no longer true.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub(crate) declaration: Declaration,
    pub(crate) techniques: Techniques,
    pub(crate) blocks: Vec<String>,
    pub(crate) random_weights: bool,
}

fn strings(patterns: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    patterns.into_iter().map(Into::into).collect()
}

impl Recipe {
    /// Declares that exactly these parameters train.
    pub fn expecting(patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            declaration: Declaration::expecting(patterns),
            techniques: Techniques::new(),
            blocks: strings(["*"]),
            random_weights: false,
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
        self.declaration.rows.push((pattern.into(), rows.into_iter().collect()));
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

    /// Exempts modules in which some rows or columns are meant never to train, such as a masked convolution.
    pub fn masked(self, patterns: impl IntoIterator<Item = impl Into<String>>, reason: &str) -> Self {
        self.exempt(Verdict::Masked, strings(patterns), reason)
    }

    /// Exempts modules whose gradient is meant not to be the slope of the loss: those before a straight-through
    /// estimator, a deliberate stop-gradient or a gradient reversal. They must still train.
    pub fn surrogate(self, patterns: impl IntoIterator<Item = impl Into<String>>, reason: &str) -> Self {
        self.exempt(Verdict::Surrogate, strings(patterns), reason)
    }

    /// Declares modules that change without a gradient, such as an EMA teacher, or a frozen norm whose running
    /// statistics are meant to follow the data. Under a [monitor](crate::Monitor), one that never moves fails.
    pub fn averaged(self, patterns: impl IntoIterator<Item = impl Into<String>>, reason: &str) -> Self {
        self.exempt(Verdict::Averaged, strings(patterns), reason)
    }

    /// Declares modules that train in only a part of the run, as with gradual unfreezing. A [monitor](crate::Monitor)
    /// lets them stand still at any time, and fails those that have not trained by its `finish`. A gate expects them to
    /// train like any other.
    pub fn staged(self, patterns: impl IntoIterator<Item = impl Into<String>>, reason: &str) -> Self {
        self.exempt(Verdict::Staged, strings(patterns), reason)
    }

    /// Also asks for batches that meet `condition`, and exempts nothing on them.
    pub fn also_when(self, condition: &str) -> Self {
        self.exempt(Verdict::Conditional, Vec::new(), condition)
    }

    /// Says that adapters train in the place of the model's own weights. An exemption may then name parameters that
    /// are not expected to train, so one list of exemptions serves the model with and without adapters.
    pub fn adapted(mut self, is_adapted: bool) -> Self {
        self.declaration.is_adapted = is_adapted;
        self
    }

    /// Drops every exemption and condition, to see what fails without them.
    pub fn without_exemptions(mut self) -> Self {
        self.declaration.exemptions.clear();
        self
    }

    /// Adds exemptions that are given as data. Each is as the method for its verdict describes.
    pub fn exempting(mut self, exemptions: impl IntoIterator<Item = Exemption>) -> Self {
        self.declaration.exemptions.extend(exemptions);
        self
    }

    /// Its [techniques](Self::techniques), which also freeze what is [unreachable](Self::unreachable). The gate prepares
    /// a model with these, and so can a run under a [monitor](crate::Monitor).
    pub fn preparation(&self) -> Techniques {
        let exemptions = self.declaration.exemptions.iter();
        let unreachable = exemptions.filter(|exemption| exemption.verdict == Verdict::Frozen);
        self.techniques.clone().freeze(unreachable.flat_map(|exemption| &exemption.patterns))
    }

    fn exempt(self, verdict: Verdict, patterns: Vec<String>, reason: &str) -> Self {
        self.exempting([Exemption::new(verdict, patterns, reason)])
    }
}
