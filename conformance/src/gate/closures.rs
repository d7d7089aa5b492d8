//! The matrix for a model of your own, from three closures.

use burn::module::Module;
use burn::optim::ModuleOptimizer;
use burn::tensor::{Device, Tensor};
use gradzoo_lora::Lora;
use gradzoo_ops::{AnyTensor, Pattern, Precision, Rng};
use gradzoo_training::{LossError, Objective, Techniques, TrainError};

use crate::{Adapters, BatchRequest, Cell, Checker, OwnStep, Recipe, Report, Subject};

type OfBatch<'a, M, B, T> = Box<dyn Fn(&M, &B) -> T + Sync + 'a>;

struct Term<'a, M, B> {
    name: String,
    value: OfBatch<'a, M, B, Tensor<1>>,
}

/// Runs the matrix on any Burn module `M` with batches `B`. The [crate's docs](crate) have an example.
pub struct Gate<'a, M, B> {
    name: String,
    build: Box<dyn Fn(&Device) -> M + Sync + 'a>,
    batch: Box<dyn Fn(&mut BatchRequest) -> B + Sync + 'a>,
    loss: OfBatch<'a, M, B, Tensor<1>>,
    output: Option<OfBatch<'a, M, B, AnyTensor>>,
    terms: Vec<Term<'a, M, B>>,
    own_step: Option<OwnStep<'a, M, B>>,
    recipe: Recipe,
    adapters: Vec<Lora>,
    checker: Checker,
    cells: Vec<String>,
    precisions: Vec<Precision>,
}

impl<'a, M: Module, B> Gate<'a, M, B> {
    /// Takes the `name` that the cells' ids begin with, and how to `build` the model, draw a `batch` and get its `loss`.
    ///
    /// The closures may draw from Burn's generator. The checker seeds it.
    pub fn new(
        name: &str,
        build: impl Fn(&Device) -> M + Sync + 'a,
        batch: impl Fn(&mut BatchRequest) -> B + Sync + 'a,
        loss: impl Fn(&M, &B) -> Tensor<1> + Sync + 'a,
    ) -> Self {
        Self {
            name: name.to_owned(),
            build: Box::new(build),
            batch: Box::new(batch),
            loss: Box::new(loss),
            output: None,
            terms: Vec::new(),
            own_step: None,
            recipe: Recipe::expecting([] as [&str; 0]),
            adapters: Vec::new(),
            checker: Checker::new(),
            cells: Vec::new(),
            precisions: Vec::new(),
        }
    }

    /// Declares what should train. Without a declaration the cells without adapters fail.
    pub fn recipe(self, recipe: Recipe) -> Self {
        Self { recipe, ..self }
    }

    /// Adds the `lora-on` cells, in which exactly these adapters, and any others given, should train.
    ///
    /// The recipe's exemptions hold for the adapters of the modules that they name.
    pub fn lora(mut self, lora: Lora) -> Self {
        self.adapters.push(lora);
        self
    }

    /// Sets the devices, the transport, the optimizer, the learning rate, the float type and the extent of the checks.
    pub fn checker(self, checker: Checker) -> Self {
        Self { checker, ..self }
    }

    /// Gives the model's output, with the samples in its first dimension. The gate then fails a sample whose output
    /// depends on another's input, and can check a [causal axis](Checker::causal).
    pub fn output<const D: usize>(self, output: impl Fn(&M, &B) -> Tensor<D> + Sync + 'a) -> Self {
        Self { output: Some(Box::new(move |model, batch| output(model, batch).into())), ..self }
    }

    /// Names one term of the loss, so that the report says which terms reach each parameter.
    pub fn term(mut self, name: &str, value: impl Fn(&M, &B) -> Tensor<1> + Sync + 'a) -> Self {
        self.terms.push(Term { name: name.to_owned(), value: Box::new(value) });
        self
    }

    /// Also checks the step of your own loop. `start` gets a new `optimizer` and returns that step, which takes the
    /// model, four micro-batches and the learning rate, and returns the updated model.
    ///
    /// Each update must be what another such optimizer makes of the sum or the mean of the micro-batches' gradients,
    /// whether clipped to a global norm of 1 or not. Dropout and the like are switched off for this.
    ///
    /// ```
    /// use burn::nn::{Linear, LinearConfig};
    /// use burn::optim::{AdamWConfig, GradientsAccumulator, GradientsParams};
    /// use burn::prelude::*;
    /// use gradzoo_conformance::{Gate, Recipe};
    ///
    /// let loss = |model: &Linear, x: &Tensor<2>| model.forward(x.clone()).square().mean();
    /// Gate::new("linear", |device| LinearConfig::new(3, 3).init(device), |data| data.normal([4, 3]), loss)
    ///     .recipe(Recipe::expecting(["*"]))
    ///     .step(
    ///         || AdamWConfig::new().init(),
    ///         |mut optimizer| {
    ///             let mut accumulator = GradientsAccumulator::new();
    ///             move |model: Linear, batches: &[Tensor<2>], rate| {
    ///                 for x in batches {
    ///                     let gradients = GradientsParams::from_grads(loss(&model, x).backward(), &model);
    ///                     accumulator.accumulate(&model, gradients);
    ///                 }
    ///                 optimizer.step(rate, model, accumulator.grads())
    ///             }
    ///         },
    ///     )
    ///     .run()?
    ///     .assert_passed();
    /// # Ok::<(), gradzoo_conformance::TrainError>(())
    /// ```
    pub fn step<F: FnMut(M, &[B], f64) -> M + 'a>(
        self,
        optimizer: impl Fn() -> ModuleOptimizer + Sync + 'a,
        start: impl Fn(ModuleOptimizer) -> F + Sync + 'a,
    ) -> Self {
        Self { own_step: Some(OwnStep::new(optimizer, start)), ..self }
    }

    /// Runs the cells in this [mixed precision](gradzoo_training::StepConfig::precision), and in any others given.
    ///
    /// The batch must have the [request's type](BatchRequest::dtype), and the model must also run in f32.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.precisions.push(precision);
        self
    }

    /// Keeps the cells whose whole id matches this glob, or any other given. `*` crosses slashes.
    pub fn cell(mut self, glob: impl Into<String>) -> Self {
        self.cells.push(glob.into());
        self
    }

    /// Runs the cells. A panic in a closure fails that cell, and the others go on. An error means bad settings.
    pub fn run(&self) -> Result<Report, TrainError> {
        let adapters =
            if self.adapters.is_empty() { &[Adapters::Off][..] } else { &[Adapters::Off, Adapters::On] };
        let all = Cell::matrix_on(&self.name, adapters, &self.checker.on_devices()?.rank_counts(None));
        let globs: Vec<_> = self.cells.iter().map(|glob| Pattern::whole(glob)).collect::<Result<_, _>>()?;
        let (cells, precisions) = Cell::select(&all, &self.precisions, &globs).map_err(|idle| {
            TrainError::setting("a cell's glob", "one that matches an id", format!("`{idle}`"))
        })?;
        let checker = self.checker.clone().sharing();
        let reports = cells.iter().map(|cell| checker.check(self, cell)).collect::<Result<_, _>>()?;
        Ok(Report::new(reports).out_of(all.len() * precisions))
    }
}

impl<M, B> Objective<M> for Gate<'_, M, B> {
    type Batch = B;

    fn loss(&self, model: &M, batch: &B, _: &mut Rng) -> Result<Tensor<1>, LossError> {
        Ok((self.loss)(model, batch))
    }
}

impl<M: Module, B> Subject for Gate<'_, M, B> {
    type Model = M;

    fn model(&self, device: &Device) -> M {
        (self.build)(device)
    }

    fn recipe(&self, adapters: Adapters) -> Result<Recipe, String> {
        if adapters == Adapters::Off {
            return Ok(self.recipe.clone());
        }
        let mut recipe = self.recipe.clone().adapted(true);
        recipe.declaration.expected = vec!["lora_[AB]".to_owned()];
        Ok(recipe.techniques(self.adapters.iter().cloned().fold(Techniques::new(), Techniques::adapters)))
    }

    fn has_output(&self) -> bool {
        self.output.is_some()
    }

    fn own_step(&self) -> Option<&OwnStep<'_, M, B>> {
        self.own_step.as_ref()
    }

    fn terms(&self) -> Vec<String> {
        self.terms.iter().map(|term| term.name.clone()).collect()
    }

    fn term(&self, index: usize, model: &M, batch: &B, _: &mut Rng) -> Result<Tensor<1>, LossError> {
        let term = self.terms.get(index).ok_or("the loss has no such term")?;
        Ok((term.value)(model, batch))
    }

    fn batch(&self, request: &mut BatchRequest) -> B {
        (self.batch)(request)
    }

    fn output(&self, model: &M, batch: &B, _: &mut Rng) -> Result<AnyTensor, LossError> {
        Ok(self
            .output
            .as_ref()
            .map_or_else(|| (self.loss)(model, batch).into(), |output| output(model, batch)))
    }
}

impl<M, B> std::fmt::Debug for Gate<'_, M, B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Gate").field("name", &self.name).field("recipe", &self.recipe).finish_non_exhaustive()
    }
}
