//! Choosing layers and putting adapters on them.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use burn::module::{Module, Param, Reparameterizer};
use burn::tensor::{DType, Tensor};
use gradzoo_ops::{AnyTensor, Pattern, Rng, params};

use crate::LoraError;
use crate::adapter::{Adapter, adapter_names};
use crate::factors::{Factors, Layer};
use crate::files::Stored;

/// The adapters of one component of a model, new or from a file.
#[derive(Clone, Debug)]
pub struct Lora {
    component: String,
    targets: Vec<String>,
    source: Source,
    strength: f64,
    is_lenient: bool,
    is_gaussian: bool,
    adds_magnitudes: bool,
    is_in_f32: bool,
}

#[derive(Clone, Debug)]
enum Source {
    New { rank: usize, alpha: f64 },
    Stored(Arc<Stored>),
}

/// How many layers each target selected.
#[derive(Clone, Debug)]
pub struct Matches {
    counts: Vec<(String, usize)>,
    layers: usize,
    left_out: Vec<String>,
}

impl Matches {
    /// The number of layers that the target `pattern` selected.
    pub fn count(&self, pattern: &str) -> usize {
        self.iter().find(|(own, _)| *own == pattern).map_or(0, |(_, count)| count)
    }

    /// Each target with its number of layers.
    pub fn iter(&self) -> impl Iterator<Item = (&str, usize)> {
        self.counts.iter().map(|(pattern, count)| (pattern.as_str(), *count))
    }

    /// The keys that a [lenient](Lora::lenient) file had for layers that the model lacks.
    pub fn left_out(&self) -> &[String] {
        &self.left_out
    }

    /// The number of layers that got an adapter.
    pub fn layers(&self) -> usize {
        self.layers
    }
}

impl Lora {
    const MAX_RANK: usize = 1 << 14;

    /// New adapters, started as PEFT starts them: a random down matrix and a zero up matrix.
    pub fn new(rank: usize, alpha: f64) -> Self {
        Self::of(Source::New { rank, alpha })
    }

    /// The adapters in a PEFT folder, which has `adapter_config.json` and `adapter_model.safetensors`.
    ///
    /// Every tensor in it must find its layer. [Targets](Self::targets), if given, narrow the layers on offer.
    pub fn from_peft(folder: &Path) -> Result<Self, LoraError> {
        Ok(Self::of(Source::Stored(Arc::new(Stored::open_peft(folder)?))))
    }

    /// The adapters in a file or folder of any [dialect](crate::Dialect), old or new, for one component or several.
    ///
    /// Every tensor must find its layer. Other methods, such as LoHa and LoKr, are refused by name.
    pub fn from_path(path: &Path) -> Result<Self, LoraError> {
        Ok(Self::of(Source::Stored(Arc::new(Stored::open(path)?))))
    }

    /// The files that its tensors are in.
    pub fn files(&self) -> Vec<&Path> {
        match &self.source {
            Source::New { .. } => Vec::new(),
            Source::Stored(stored) => stored.files(),
        }
    }

    /// Whether it began as a part of the weights, as PiSSA and OLoRA do. It then needs them as they were.
    pub fn is_residual(&self) -> bool {
        matches!(&self.source, Source::Stored(stored) if stored.is_residual())
    }

    fn of(source: Source) -> Self {
        Self {
            component: String::new(),
            targets: Vec::new(),
            source,
            strength: 1.0,
            is_lenient: false,
            is_gaussian: false,
            adds_magnitudes: false,
            is_in_f32: false,
        }
    }

    /// Lets a file have what the web UIs pass over: embeddings under `bundle_emb`, and layers that one of the model's text
    /// encoders lacks. [`Matches::left_out`] names those layers.
    pub fn lenient(self) -> Self {
        Self { is_lenient: true, ..self }
    }

    /// Starts the down matrices of new adapters as diffusers' scripts do: normal, with a deviation of one over the rank.
    pub fn gaussian(self) -> Self {
        Self { is_gaussian: true, ..self }
    }

    /// Makes them DoRA. An adapter without a magnitude gets the one with which it changes nothing yet.
    pub fn dora(self) -> Self {
        Self { adds_magnitudes: true, ..self }
    }

    /// Makes them f32, and not the type of their weights. That is how a trainer in mixed precision keeps them.
    pub fn in_f32(self) -> Self {
        Self { is_in_f32: true, ..self }
    }

    /// Whether any of them will have DoRA's magnitude.
    pub fn is_dora(&self) -> bool {
        self.adds_magnitudes || matches!(&self.source, Source::Stored(stored) if stored.has_magnitudes())
    }

    /// Multiplies the adapters' effect.
    pub fn strength(self, strength: f64) -> Self {
        Self { strength, ..self }
    }

    /// Confines the adapters to the part of the model at `path`, such as `unet`.
    pub fn within(mut self, path: impl Into<String>) -> Self {
        self.component = path.into();
        self
    }

    /// Adds [patterns](Pattern) for the layers to adapt, such as `to_q` or `down_blocks.*.conv1`.
    ///
    /// A layer is a module with a `weight` of rank 2 to 5, other than an embedding.
    pub fn targets(mut self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.targets.extend(patterns.into_iter().map(Into::into));
        self
    }

    /// Attaches the adapters, and freezes every parameter of the model that is not an adapter's.
    ///
    /// Running statistics are frozen too, so that the base and the saved adapters are the whole trained model.
    /// Dropout stays as it is.
    pub fn attach<M: Module>(&self, model: M, rng: &Rng) -> Result<(M, Matches), LoraError> {
        // Freezing comes first, since it initialises the weights. A lazy one in column layout has another shape.
        let earlier: HashSet<_> = adapter_names(&model).into_iter().collect();
        let model = params::freeze_statistics(params::set_trainable(model, |name| earlier.contains(name)));

        let layout = params::layout(&model);
        let layers = layout.iter().filter_map(|param| Layer::new(param, &self.component)).collect();
        let (layers, counts) = self.select(layers)?;
        let device = model.devices().into_iter().next().unwrap_or_default().without_autodiff();
        if !self.strength.is_finite() {
            let (expected, found) = ("a finite number".to_owned(), self.strength.to_string());
            return Err(LoraError::Setting { setting: "strength", expected, found });
        }
        let (mut left_out, weights) = (Vec::new(), HashMap::from_iter(params::values(&model)));
        let adapters = match &self.source {
            Source::Stored(stored) => {
                let read = stored.read(layers, &self.component, self.is_lenient, &weights)?;
                left_out = read.left_out;
                read.adapters
            }
            &Source::New { rank, alpha } => {
                self.validate(rank, alpha)?;
                let start = |layer: Layer| {
                    let [down, up] = layer.factor_shapes(rank);
                    let mut rng = rng.fork(&layer.weight);
                    let down = if self.is_gaussian {
                        rng.normal(&down, (rank as f32).recip(), &device)
                    } else {
                        let inputs: usize = down[1..].iter().product();
                        rng.uniform(&down, (inputs as f32).sqrt().recip(), &device)
                    };
                    let up = AnyTensor::from(Tensor::<1>::zeros([up.iter().product::<usize>()], &device))
                        .reshape(&up);
                    (layer, Factors { down, up, scale: alpha / rank as f64, magnitude: None })
                };
                layers.into_iter().map(start).collect()
            }
        };

        let occupied: HashSet<_> = layout.iter().filter_map(|param| param.reparameterizes.as_ref()).collect();
        if let Some((layer, _)) = adapters.iter().find(|(layer, _)| occupied.contains(&layer.weight)) {
            return Err(LoraError::Occupied(layer.weight.clone()));
        }
        let matches = Matches { counts, layers: adapters.len(), left_out };
        let mut waiting = HashMap::new();
        for (layer, factors) in adapters {
            let weight = &weights[&layer.weight];
            let mut factors = factors.at_strength(self.strength, &layer, weight);
            if self.adds_magnitudes && factors.magnitude.is_none() {
                factors = factors.with_magnitude(&layer, weight);
            }
            let dtype = if self.is_in_f32 { DType::F32 } else { weight.dtype() };
            waiting.insert(layer.weight.clone(), (layer, factors, dtype));
        }
        let model = model
            .apply_reparameterization(Attacher::<2>(&mut waiting))
            .apply_reparameterization(Attacher::<3>(&mut waiting))
            .apply_reparameterization(Attacher::<4>(&mut waiting))
            .apply_reparameterization(Attacher::<5>(&mut waiting));
        Ok((model, matches))
    }

    fn validate(&self, rank: usize, alpha: f64) -> Result<(), LoraError> {
        let (setting, expected, found) = if !(1..=Self::MAX_RANK).contains(&rank) {
            ("rank", format!("1 to {}", Self::MAX_RANK), rank.to_string())
        } else if !(alpha.is_finite() && alpha > 0.0) {
            ("alpha", "a positive number".to_owned(), alpha.to_string())
        } else if self.targets.is_empty() {
            ("targets", "at least one pattern".to_owned(), "none".to_owned())
        } else {
            return Ok(());
        };
        Err(LoraError::Setting { setting, expected, found })
    }

    fn select(&self, mut layers: Vec<Layer>) -> Result<(Vec<Layer>, Counts), LoraError> {
        let patterns: Vec<_> =
            self.targets.iter().map(|text| Pattern::new(text)).collect::<Result<_, _>>()?;
        let mut counts = Vec::new();
        for pattern in &patterns {
            let count = layers.iter().filter(|layer| pattern.matches(&layer.weight)).count();
            if count == 0 {
                let scope = match self.component.as_str() {
                    "" => "the model".to_owned(),
                    component => format!("`{component}`"),
                };
                return Err(LoraError::NoMatch { pattern: pattern.to_string(), layers: layers.len(), scope });
            }
            counts.push((pattern.to_string(), count));
        }
        layers.retain(|layer| {
            patterns.is_empty() || patterns.iter().any(|pattern| pattern.matches(&layer.weight))
        });
        Ok((layers, counts))
    }
}

type Counts = Vec<(String, usize)>;

/// A reparameterizer attaches one type of adapter, and that type has a rank.
struct Attacher<'a, const RANK: usize>(&'a mut HashMap<String, (Layer, Factors, DType)>);

impl<const RANK: usize> Reparameterizer for Attacher<'_, RANK> {
    type Reparam = Adapter<RANK>;

    fn reparameterize<const D: usize>(
        &mut self,
        path: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Adapter<RANK>>) {
        let adapter = (D == RANK).then(|| self.0.remove(path)).flatten().map(|(layer, factors, dtype)| {
            let device = param.lazy_device();
            Adapter::new(factors, layer.transposed, |factor| factor.cast(dtype).constant_on(&device))
        });
        (param, adapter)
    }
}
