//! The ranks of one run, whether they are threads of this process or other processes.

use burn::tensor::Device;
use gradzoo_ops::devices;
use gradzoo_training::{Connection, ThreadRank, TrainError, Trainer};
use gradzoo_verdicts::facts::BlockRuns;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Stop;
use super::context::{Context, Plan};
use super::link::{Link, bits};
use super::ranks::{RankView, on_each_rank};
use super::recomputation::Counter;
use crate::Subject;
use crate::tensors::{self, Fingerprints};

/// What the leading process has all ranks do.
#[derive(Serialize, Deserialize)]
enum Order {
    /// With the seed of the data.
    Start(u64),
    Step(Plan, #[serde(with = "bits")] f64),
    Finish,
}

pub(super) struct Replicas<'a, S: Subject> {
    context: Context<'a, S>,
    /// Those in this process.
    members: Vec<Member<S::Model>>,
}

struct Member<M> {
    rank: usize,
    device: Device,
    trainer: Trainer<M>,
    counter: Counter,
}

/// A member, with what it has found.
type Returned<M, T> = (Member<M>, T);

/// What one rank has to show at the end.
#[derive(Serialize, Deserialize)]
pub(super) struct Remains {
    /// Of all that is not expected to train.
    pub(super) resting: Fingerprints,
    pub(super) blocks: Vec<BlockRuns>,
}

impl<'a, S: Subject> Replicas<'a, S> {
    /// The ranks start from the values that `model` has in the leading process.
    pub(super) fn start(context: Context<'a, S>, model: &S::Model) -> Result<Self, Stop> {
        announce(&context, Order::Start(context.seed))?;
        let compares = context.subject.draws_from_burn() && devices::is_cpu(context.checker.device());
        let members = connect(&context).map_err(Stop::from).and_then(|ranks| {
            let ranks = ranks.into_iter().map(|rank| (rank, Counter::watch(model.clone(), compares)));
            on_each_rank(ranks.collect(), |((device, ranks), (model, counter))| {
                let (rank, device) = (ranks.rank(), context.for_rank(&device));
                let trainer = Trainer::distributed(&model, &device, context.step_config(), ranks)?;
                Ok(Member { rank, device, trainer, counter })
            })
        });
        let mut replicas = Self { context, members: Vec::new() };
        replicas.pool(members.map(|members| members.into_iter().map(|member| (member, ())).collect()))?;
        Ok(replicas)
    }

    /// This process's first trainer, which in the leading one is rank 0's.
    pub(super) fn first(&self) -> &Trainer<S::Model> {
        &self.members[0].trainer
    }

    /// The other processes learn of it with the next step.
    pub(super) fn set_learning_rate(&mut self, learning_rate: f64) {
        self.members.iter_mut().for_each(|member| member.trainer.set_learning_rate(learning_rate));
    }

    pub(super) fn step(&mut self, plan: &Plan) -> Result<Vec<RankView>, Stop> {
        let context = self.context;
        announce(&context, Order::Step(plan.clone(), self.first().learning_rate()))?;
        let stepped = on_each_rank(std::mem::take(&mut self.members), |mut member| {
            let draws = context.draws(member.trainer.steps(), member.rank, plan, &member.device);
            let batches: Vec<_> = draws.into_iter().map(|(batch, _)| batch).collect();
            let view = RankView::of_step(&mut member.trainer, context.subject, &batches)?;
            Ok((member, view))
        });
        self.pool(stepped)
    }

    pub(super) fn finish(mut self) -> Result<Vec<Remains>, Stop> {
        let scope = self.context.scope;
        announce(&self.context, Order::Finish)?;
        let finished = on_each_rank(std::mem::take(&mut self.members), |member| {
            let resting = tensors::resting(member.trainer.model(), scope);
            let blocks = member.counter.counts();
            Ok((member, Remains { resting, blocks }))
        });
        self.pool(finished)
    }

    /// Takes the members back, and returns what all ranks of all processes found.
    fn pool<T: Serialize + DeserializeOwned>(
        &mut self,
        results: Result<Vec<Returned<S::Model, T>>, Stop>,
    ) -> Result<Vec<T>, Stop> {
        let own = results.map(|results| {
            let found: Vec<T>;
            (self.members, found) = results.into_iter().unzip();
            found
        });
        match self.context.link {
            Some(link) => Ok(link.pool(own)?.into_iter().flatten().collect()),
            None => own,
        }
    }
}

fn connect<S: Subject>(context: &Context<'_, S>) -> Result<Vec<Connection>, TrainError> {
    let (checker, size) = (context.checker, context.cell.ranks);
    let Some(wrap) = checker.wrapper else {
        return checker.transport.connect(size, &checker.devices);
    };
    let ranks =
        ThreadRank::group(size).into_iter().map(|rank| wrap(rank.timeout(checker.transport.timeout())));
    Ok(checker.devices.iter().cycle().cloned().zip(ranks).collect())
}

fn announce<S: Subject>(context: &Context<'_, S>, order: Order) -> Result<(), Stop> {
    context.watchdog.beat();
    context.link.filter(|link| link.leads()).map_or(Ok(()), |link| link.pool(Ok(Some(order))).map(drop))
}

/// Does as the leading process says, until that ends the cell or something stops it.
pub(super) fn follow<S: Subject>(context: Context<'_, S>, link: &Link, model: &S::Model) -> Stop {
    let mut replicas = None;
    let mut obey = || {
        match (link.pool(Ok(None))?.swap_remove(0), replicas.take()) {
            (None, waiting) => {
                context.watchdog.beat();
                replicas = waiting;
            }
            (Some(Order::Start(seed)), _) => {
                replicas = Some(Replicas::start(Context { seed, ..context }, model)?)
            }
            (Some(Order::Step(plan, learning_rate)), Some(started)) => {
                let started = replicas.insert(started);
                started.set_learning_rate(learning_rate);
                started.step(&plan)?;
            }
            (Some(Order::Finish), Some(started)) => drop(started.finish()?),
            _ => unreachable!("a run starts before it steps or finishes"),
        }
        Ok(())
    };
    loop {
        if let Err(stop) = obey() {
            return stop;
        }
    }
}
