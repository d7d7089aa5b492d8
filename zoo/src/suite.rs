//! Choosing cells and a model.

use std::path::PathBuf;

use gradzoo_conformance::Cell;
use gradzoo_families::AnyFamily;
use gradzoo_ops::{Pattern, Precision, devices};
use gradzoo_training::Transport;

use crate::engine::Engine;
use crate::extra::{JOINER, techniques};
use crate::faults::TOY;
use crate::matrix::{cells_of, cells_with};
use crate::member::family_named;
use crate::source::Source;
use crate::{Fault, Plan, ZooError};

/// What `gradzoo check` should run. Each setter is one of its options; with none, the whole matrix on tiny presets.
#[derive(Clone, Debug, Default)]
pub struct Suite {
    families: Vec<String>,
    cells: Vec<String>,
    techniques: Vec<String>,
    model: Option<PathBuf>,
    random_weights: bool,
    fresh: Vec<String>,
    latent: Option<usize>,
    fault: Option<String>,
    is_repaired: bool,
    shard: Option<(usize, usize)>,
    seed: u64,
    engine: Engine,
}

impl Suite {
    /// The whole matrix.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps the cells of this family, and of any others given.
    pub fn family(mut self, name: impl Into<String>) -> Self {
        self.families.push(name.into());
        self
    }

    /// Keeps the cells whose whole id matches this glob, or any other given. `*` crosses slashes.
    pub fn cell(mut self, glob: impl Into<String>) -> Self {
        self.cells.push(glob.into());
        self
    }

    /// Takes the cells with this one of the [`techniques`] of `train`, or with `all`, in the place of the plain ones.
    ///
    /// Their ids begin like `sd15+dora/`. A [glob](Self::cell) that names a technique so brings it along.
    pub fn with(mut self, technique: impl Into<String>) -> Self {
        self.techniques.push(technique.into());
        self
    }

    /// Checks the model in a diffusers folder or a parity case. The family follows from its configs.
    ///
    /// With the family `tune-a-video`, a folder of Stable Diffusion is inflated.
    pub fn model(self, folder: impl Into<PathBuf>) -> Self {
        Self { model: Some(folder.into()), ..self }
    }

    /// Reads only the folder's configs, and draws the weights.
    pub fn random_weights(self, random_weights: bool) -> Self {
        Self { random_weights, ..self }
    }

    /// Gives the modules that match this [pattern](Pattern), or any other given, the values that they start
    /// training with, in the place of the folder's.
    pub fn fresh(mut self, pattern: impl Into<String>) -> Self {
        self.fresh.push(pattern.into());
        self
    }

    /// Sets the side of the latent.
    pub fn latent(self, side: usize) -> Self {
        Self { latent: Some(side), ..self }
    }

    /// Runs only the set-up of one of the [`faults`](crate::faults).
    pub fn inject(self, fault: impl Into<String>) -> Self {
        Self { fault: Some(fault.into()), ..self }
    }

    /// Runs the injected fault's repaired twin, which should pass. It is an error if it [has none](Fault::has_twin).
    pub fn repaired(self, is_repaired: bool) -> Self {
        Self { is_repaired, ..self }
    }

    /// Deals the selected cells out in turn to `count` shards, and keeps those of the one with this number, from 1.
    pub fn shard(self, number: usize, count: usize) -> Self {
        Self { shard: Some((number, count)), ..self }
    }

    /// Sets the seed of the random weights and of the data.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Runs on the devices of these [names](gradzoo_ops::devices::open_all), and not on those of `GRADZOO_DEVICE`.
    pub fn device(mut self, names: impl Into<String>) -> Self {
        self.engine.devices = Some(names.into());
        self
    }

    /// Sets how the ranks [reach each other](gradzoo_conformance::Checker::transport). With MPI, every cell has a rank a process.
    pub fn transport(mut self, transport: Transport) -> Self {
        self.engine.transport = Some(transport);
        self
    }

    /// Sets the ranks of the cells that have several. The default is one for each device, and at least two.
    pub fn ranks(mut self, ranks: usize) -> Self {
        self.engine.ranks = Some(ranks);
        self
    }

    /// Runs the cells in this [mixed precision](gradzoo_training::StepConfig::precision), and in any others given.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.engine.precisions.push(precision);
        self
    }

    /// Casts everything to this type, [without f32 weights](gradzoo_conformance::Checker::dtype) for the optimizer.
    pub fn dtype(mut self, dtype: Precision) -> Self {
        self.engine.dtype = Some(dtype);
        self
    }

    /// Sets the [learning rate](gradzoo_conformance::Checker::learning_rate) at which everything must move.
    pub fn learning_rate(mut self, learning_rate: f64) -> Self {
        self.engine.learning_rate = Some(learning_rate);
        self
    }

    /// Resolves the selection and loads the model. A filter that selects nothing is an error.
    pub fn plan(&self) -> Result<Plan, ZooError> {
        let fault = self.fault.as_deref().map(Fault::named).transpose()?;
        let checker = self.engine.checker(self.seed)?;
        let (model, ranks) = (self.model.as_deref(), checker.rank_counts(self.engine.ranks));
        let device = checker.first_device()?;
        let source = Source::open(model, self.random_weights, &self.fresh, self.latent, self.seed, &device)?;
        let mut cells = Vec::new();
        for family in self.choose_families(&source, fault)? {
            match fault {
                Some(fault) => cells.push(fault.cell(family)),
                None => cells.extend(self.offered(family_named(family)?, &ranks)?),
            }
        }
        let all = match (fault, &self.model) {
            (Some(_), _) => 1,
            (None, Some(_)) => cells.len(),
            (None, None) => {
                let counts = AnyFamily::ALL.iter().map(|&family| Ok(self.offered(family, &ranks)?.len()));
                counts.sum::<Result<_, ZooError>>()?
            }
        };
        if !self.techniques.is_empty() && (cells.is_empty() || fault.is_some()) {
            return Err(ZooError::option("with", "a family that `train` takes, and no fault", "another"));
        }
        let setup = fault.map(|fault| fault.setup(self.is_repaired)).transpose()?;
        let (cells, precisions) = self.filter(&cells)?;
        // Processes must take the cells in one order, and a GPU has one thread that compiles its kernels.
        let takes_turns = self.engine.processes().is_some() || !devices::is_cpu(&device);
        Ok(Plan::new(cells, all * precisions, &source, checker, setup, self.command())?
            .one_at_a_time(takes_turns))
    }

    /// The family's cells, before the filters.
    fn offered(&self, family: AnyFamily, ranks: &[usize]) -> Result<Vec<Cell>, ZooError> {
        let mut names =
            Vec::from_iter(self.techniques.iter().map(String::as_str).filter(|name| *name != "all"));
        let is_brought =
            |name: &&str| self.cells.iter().any(|glob| glob.contains(&format!("{JOINER}{name}/")));
        names.extend(
            techniques()
                .iter()
                .filter(|name| self.techniques.iter().any(|own| own == "all") || is_brought(name)),
        );
        names.sort_unstable();
        names.dedup();
        let mut cells = if self.techniques.is_empty() { cells_of(family, ranks) } else { Vec::new() };
        for name in names {
            cells.extend(cells_with(family, name, ranks)?);
        }
        Ok(cells)
    }

    /// The names of the families whose cells are on offer.
    fn choose_families(&self, source: &Source, fault: Option<&Fault>) -> Result<Vec<&'static str>, ZooError> {
        let names = |families: &[AnyFamily]| Vec::from_iter(families.iter().map(|family| family.name()));
        let asked =
            names(&self.families.iter().map(|name| family_named(name)).collect::<Result<Vec<_>, _>>()?);
        let wanted = fault.map_or(names(AnyFamily::ALL), |fault| fault.families().to_vec());
        let offered = match &source.folder {
            Some(folder) => names(&AnyFamily::of_folder(folder)?),
            None => names(AnyFamily::ALL),
        };
        let chosen = if !asked.is_empty() {
            offered.iter().copied().filter(|name| asked.contains(name)).collect()
        } else if source.folder.is_some() {
            vec![*offered.iter().find(|name| wanted.contains(name)).unwrap_or(&offered[0])]
        } else if fault.is_some() && self.cells.is_empty() {
            // A fault runs on one family, unless a filter is there to choose among them.
            wanted[..1].to_vec()
        } else {
            wanted.clone()
        };
        if chosen.is_empty() {
            return Err(ZooError::option(
                "family",
                format!("{} for this model", offered.join(" or ")),
                asked.join(" or "),
            ));
        }
        if chosen.iter().all(|name| wanted.contains(name)) {
            return Ok(chosen);
        }
        let expected = if wanted == [TOY] {
            "no --model or --family, as this fault has its own network".to_owned()
        } else {
            format!("a model of the family {}", wanted.join(" or "))
        };
        Err(ZooError::option("inject", expected, chosen.join(" or ")))
    }

    /// It also returns how many precisions were on offer.
    fn filter(&self, cells: &[Cell]) -> Result<(Vec<Cell>, usize), ZooError> {
        let globs: Vec<_> = self.cells.iter().map(|glob| Pattern::whole(glob)).collect::<Result<_, _>>()?;
        let example = cells.last().map(Cell::to_string).unwrap_or_default();
        let (cells, precisions) = Cell::select(cells, &self.engine.precisions, &globs).map_err(|idle| {
            let expected = format!("a glob that matches the id of a cell, such as `{example}`");
            ZooError::option("cell", expected, format!("`{idle}`, which selects nothing"))
        })?;
        let (number, count) = self.shard.unwrap_or((1, 1));
        if !(1..=count.min(cells.len())).contains(&number) {
            let expected = format!("M/N with M from 1 to N, and at most the {} selected cells", cells.len());
            return Err(ZooError::option("shard", expected, format!("{number}/{count}")));
        }
        Ok((cells.into_iter().skip(number - 1).step_by(count).collect(), precisions))
    }

    /// The command line that gives this suite, without its filters.
    fn command(&self) -> String {
        // No path or argument can hold the one character that cannot be quoted.
        let quote = |text: String| shlex::try_quote(&text.replace('\0', "")).unwrap_or_default().into_owned();
        let mut command =
            self.engine.processes().map(|count| format!("mpirun -np {count} ")).unwrap_or_default();
        command += "gradzoo check";
        if let Some(folder) = &self.model {
            command += &format!(" --model {}", quote(folder.display().to_string()));
            if self.random_weights {
                command += " --random-weights";
            }
            for name in &self.families {
                command += &format!(" --family {name}");
            }
        }
        for pattern in &self.fresh {
            command += &format!(" --fresh {}", quote(pattern.clone()));
        }
        if let Some(side) = self.latent {
            command += &format!(" --latent {side}");
        }
        if let Some(fault) = &self.fault {
            command += &format!(" --inject {fault}");
            if self.is_repaired {
                command += " --repaired";
            }
        }
        if self.seed != 0 {
            command += &format!(" --seed {}", self.seed);
        }
        command + &self.engine.options()
    }
}
