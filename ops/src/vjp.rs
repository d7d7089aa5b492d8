//! A backward pass of one's own, for any number of inputs and outputs.
//!
//! Burn's backward steps have a fixed number of parents and one output. So the parents are strung on a
//! chain of `Link`s, a `Head` at its end runs the function, and each output is a `Tap` on the head. Burn
//! runs steps from the deepest up: every tap, then the head, then the links. Only an empty token travels
//! along the chain; the real gradients wait in an `Exchange`.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, NodeGuard, Ops, OpsKind};
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Autodiff, AutodiffBackend, Backend, DispatchKindConversion, DispatchTensor, DispatchTensorKind,
    TensorMetadata,
};
use burn::tensor::{Device, GradientCheckpointingStrategy, Tensor};

use crate::AnyTensor;

/// The parents of one link. Each backward pass of Burn's takes time for every node that is alive, so they should be few.
const LINK: usize = 16;

type Vjp = Box<dyn FnOnce(Vec<Option<AnyTensor>>) -> Backflow + Send>;
type Attach = fn(Vec<AnyTensor>, &[AnyTensor], Vjp) -> Vec<AnyTensor>;

/// Puts `outputs` in the graph as functions of `parents`, with `vjp` as their backward pass.
///
/// `vjp` gets a gradient for each output that the loss depends on, and returns one for each parent. All of
/// them are without autodiff. A leaf for which it returns `None` gets no gradient. Any other parent gets
/// zeros instead, since Burn cannot skip the steps that lead to it.
///
/// The graph is locked while `vjp` runs, so it must not compute with a tensor of that graph.
///
/// # Panics
/// If a parent is tracked and [`supports_custom_vjp`] is false for its device.
pub fn custom_vjp(
    outputs: Vec<AnyTensor>,
    parents: &[AnyTensor],
    vjp: impl FnOnce(Vec<Option<AnyTensor>>) -> Vec<Option<AnyTensor>> + Send + 'static,
) -> Vec<AnyTensor> {
    custom_backward(outputs, parents, |gradients| Backflow::Gradients(vjp(gradients)))
}

/// What the function of a [`custom_backward`] step hands back.
#[derive(Debug)]
pub enum Backflow {
    /// A gradient for each parent, as in [`custom_vjp`].
    Gradients(Vec<Option<AnyTensor>>),
    /// A graph of its own, to be differentiated as a part of the enclosing backward pass.
    ///
    /// A leaf of it that is not among `leaves` has its gradient added to the result of the enclosing pass.
    Graph {
        /// A tracked number.
        root: Box<Tensor<1>>,
        /// For each parent, the tensor whose gradient it gets.
        leaves: Vec<AnyTensor>,
    },
}

/// Like [`custom_vjp`], for a function that may answer with a graph.
pub fn custom_backward(
    outputs: Vec<AnyTensor>,
    parents: &[AnyTensor],
    vjp: impl FnOnce(Vec<Option<AnyTensor>>) -> Backflow + Send + 'static,
) -> Vec<AnyTensor> {
    let Some(tracked) = parents.iter().find(|parent| parent.is_tracked()) else {
        return outputs;
    };
    let attach = backend_of(tracked).expect("gradzoo-ops lacks the cargo feature for this device's backend");
    attach(outputs, parents, Box::new(vjp))
}

/// Whether [`custom_vjp`] was built for this device's backend. GPU backends need a cargo feature.
pub fn supports_custom_vjp(device: &Device) -> bool {
    backend_of(&Tensor::<1>::zeros([1], device).into()).is_some()
}

fn backend_of(tensor: &AnyTensor) -> Option<Attach> {
    match tensor.without_autodiff().0.kind {
        DispatchTensorKind::Flex(_) => Some(attach::<burn::backend::Flex>),
        #[cfg(feature = "gpu")]
        DispatchTensorKind::Cube(_) => Some(attach::<burn::backend::Cube>),
        _ => None,
    }
}

fn attach<B: Backend>(outputs: Vec<AnyTensor>, parents: &[AnyTensor], vjp: Vjp) -> Vec<AnyTensor>
where
    DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Autodiff<B>>,
{
    let tracked: Vec<_> = parents.iter().enumerate().filter(|(_, parent)| parent.is_tracked()).collect();
    let device = tracked[0].1.device();
    let strategy = device.gradient_checkpointing_strategy().unwrap_or_default();
    let token = unwrap::<B>(Tensor::<1>::zeros([1], &device).into());
    let exchange =
        Exchange(Arc::new(Mutex::new(Slots { vjp: Some(vjp), gradients: vec![None; outputs.len()] })));

    let idle = Autodiff::<B>::from_inner(token.clone());
    let mut chain = idle.clone();
    for group in tracked.chunks(LINK) {
        let fallback =
            |parent: &AnyTensor| (!parent.is_trainable()).then(|| (parent.0.shape(), parent.dtype()));
        let state = group.iter().map(|(index, parent)| (*index, fallback(parent))).collect();
        let mut nodes = [chain.node()].into_iter().chain(group.iter().map(|(_, parent)| node::<B>(parent)));
        let nodes = std::array::from_fn(|_| nodes.next().unwrap_or_else(|| idle.node()));
        chain = record::<B, _, { LINK + 1 }>(Link(exchange.clone()), nodes, state, token.clone());
    }
    let head = record::<B, _, 1>(Head(exchange.clone()), [chain.node()], (), token.clone());
    let tap = |(index, output)| {
        let tap = Tap { index, exchange: exchange.clone() };
        let output = record::<B, _, 1>(tap, [head.node()], token.clone(), unwrap::<B>(output));
        Tensor::<1>::from_primitive::<Autodiff<B>>(output)
            .with_gradient_checkpointing_strategy(strategy)
            .into()
    };
    outputs.into_iter().enumerate().map(tap).collect()
}

/// The steps are compute-bound, which means the same under either of Burn's strategies.
pub(crate) fn record<B: Backend, S: Backward<B, N>, const N: usize>(
    step: S,
    parents: [NodeGuard; N],
    state: S::State,
    output: FloatTensor<B>,
) -> FloatTensor<Autodiff<B>> {
    match step.prepare::<NoCheckpointing>(parents).compute_bound().stateful() {
        OpsKind::Tracked(step) => step.finish(state, output),
        OpsKind::UnTracked(step) => step.finish(output),
    }
}

fn node<B: Backend>(tensor: &AnyTensor) -> NodeGuard
where
    DispatchTensor: DispatchKindConversion<Autodiff<B>>,
{
    in_graph::<B>(tensor).node()
}

fn in_graph<B: Backend>(tensor: &AnyTensor) -> FloatTensor<Autodiff<B>>
where
    DispatchTensor: DispatchKindConversion<Autodiff<B>>,
{
    Tensor::<1>::from_dispatch(tensor.0.clone())
        .with_gradient_checkpointing_strategy(GradientCheckpointingStrategy::Disabled)
        .try_into_primitive::<Autodiff<B>>()
        .expect("all parents are on one backend")
}

fn unwrap<B: Backend>(tensor: AnyTensor) -> FloatTensor<B>
where
    DispatchTensor: DispatchKindConversion<B>,
{
    Tensor::<1>::from_dispatch(tensor.0)
        .without_autodiff()
        .try_into_primitive::<B>()
        .expect("outputs and gradients are on the parents' backend")
}

/// Holds the outputs' gradients until the head has run, and the parents' afterwards.
struct Slots {
    vjp: Option<Vjp>,
    gradients: Vec<Option<AnyTensor>>,
}

#[derive(Clone)]
struct Exchange(Arc<Mutex<Slots>>);

impl Exchange {
    fn slots(&self) -> MutexGuard<'_, Slots> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl std::fmt::Debug for Exchange {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Exchange")
    }
}

#[derive(Debug)]
struct Tap {
    index: usize,
    exchange: Exchange,
}

impl<B: Backend> Backward<B, 1> for Tap
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = FloatTensor<B>;

    fn backward(self, ops: Ops<Self::State, 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let gradient = Tensor::<1>::from_primitive::<B>(grads.consume::<B>(&ops.node));
        self.exchange.slots().gradients[self.index] = Some(gradient.into());
        if let [Some(head)] = ops.parents {
            grads.register::<B>(head.id, ops.state);
        }
    }
}

#[derive(Debug)]
struct Head(Exchange);

impl<B: Backend> Backward<B, 1> for Head
where
    DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Autodiff<B>>,
{
    type State = ();

    fn backward(self, ops: Ops<(), 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let token = grads.consume::<B>(&ops.node);
        let mut slots = self.0.slots();
        if let Some(vjp) = slots.vjp.take() {
            slots.gradients = match vjp(std::mem::take(&mut slots.gradients)) {
                Backflow::Gradients(gradients) => gradients,
                Backflow::Graph { root, leaves } => {
                    let enclosing = std::mem::replace(grads, Gradients::new::<B>(ops.node, token.clone()));
                    *grads = differentiate::<B>((*root).into(), enclosing);
                    let take = |leaf: &AnyTensor| {
                        let gradient =
                            leaf.is_tracked().then(|| in_graph::<B>(leaf).grad_remove(grads))??;
                        Some(Tensor::<1>::from_primitive::<B>(gradient).into())
                    };
                    leaves.iter().map(take).collect()
                }
            };
        }
        if let [Some(chain)] = ops.parents {
            grads.register::<B>(chain.id, token);
        }
    }
}

/// Runs the backward pass of `root` so that it adds to `gradients`.
fn differentiate<B: Backend>(root: AnyTensor, gradients: Gradients) -> Gradients
where
    DispatchTensor: DispatchKindConversion<Autodiff<B>>,
{
    let (value, node) = in_graph::<B>(&root).into_parts();
    drop(root);
    record::<B, _, 1>(Resume(gradients), [node], (), value).backward()
}

/// The first step of an inner backward pass. Burn starts each with no gradients, and this puts others in their place.
struct Resume(Gradients);

impl std::fmt::Debug for Resume {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Resume")
    }
}

impl<B: Backend> Backward<B, 1> for Resume {
    type State = ();

    fn backward(self, ops: Ops<(), 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let one = grads.consume::<B>(&ops.node);
        *grads = self.0;
        if let [Some(root)] = ops.parents {
            grads.register::<B>(root.id, one);
        }
    }
}

#[derive(Debug)]
struct Link(Exchange);

impl<B: Backend> Backward<B, { LINK + 1 }> for Link
where
    DispatchTensor: DispatchKindConversion<B>,
{
    /// Each parent's index, and unless it is a leaf the shape and type of the zeros that it gets for no gradient.
    type State = Vec<(usize, Option<(burn::tensor::Shape, burn::tensor::DType)>)>;

    fn backward(self, ops: Ops<Self::State, { LINK + 1 }>, grads: &mut Gradients, _: &mut Checkpointer) {
        let token = grads.consume::<B>(&ops.node);
        let [previous, parents @ ..] = ops.parents;
        for (parent, (index, fallback)) in parents.into_iter().zip(ops.state) {
            let given = self.0.slots().gradients.get_mut(index).and_then(Option::take);
            let zeros =
                || fallback.map(|(shape, dtype)| B::float_zeros(shape, &token.device(), dtype.into()));
            if let (Some(parent), Some(gradient)) = (parent, given.map(unwrap::<B>).or_else(zeros)) {
                grads.register::<B>(parent.id, gradient);
            }
        }
        if let Some(previous) = previous {
            grads.register::<B>(previous.id, token);
        }
    }
}
