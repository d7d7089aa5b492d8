//! The sizes of a cube's work.

use cubecl::prelude::*;

use crate::gpu::Buffer;
use crate::gpu::tiles::Engine;

/// The widest head whose sums fit in a unit's registers.
const WIDEST: usize = 160;

/// What the kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Plan {
    pub(super) engine: Engine,
    /// Each owns a tile's side of tokens.
    pub(super) teams: usize,
    /// The tokens that are streamed at once.
    pub(super) streamed: usize,
    /// Of a head, in whole tiles.
    pub(super) width: usize,
    pub(super) is_causal: bool,
}

impl Plan {
    /// The largest that fits the device's shared memory.
    pub(super) fn of(queries: &Buffer, width: usize, is_causal: bool) -> Option<Self> {
        let (engine, room) =
            (Engine::of(queries), queries.client().properties().hardware.max_shared_memory_size);
        let width = width.next_multiple_of(engine.side);
        let plans = [(4, 2), (2, 2), (2, 1), (1, 1)].map(|(teams, tiles)| Self {
            engine,
            teams,
            streamed: tiles * engine.side,
            width,
            is_causal,
        });
        plans.into_iter().find(|plan| width <= WIDEST && plan.bytes(queries.dtype().size()) <= room)
    }

    /// What the backward pass takes, with some to spare for alignment.
    fn bytes(self, size: usize) -> usize {
        let tokens = (self.owned() + self.streamed) * self.engine.stride(self.width);
        let weights = self.owned() * self.engine.stride(self.streamed);
        2 * (size * (tokens + weights) + 4 * self.owned() * self.stride()) + 512
    }

    pub(super) fn owned(self) -> usize {
        self.teams * self.engine.side
    }

    pub(super) fn units(self) -> usize {
        self.teams * self.engine.team
    }

    /// The units that share an owner's scores.
    pub(super) fn lanes(self) -> usize {
        self.engine.team / self.engine.side
    }

    /// From one owner's scores to the next one's.
    pub(super) fn stride(self) -> usize {
        self.streamed + 4
    }
}

#[derive(CubeType, CubeLaunch)]
pub(super) struct Sizes {
    pub(super) samples: usize,
    pub(super) heads: usize,
    pub(super) width: usize,
    pub(super) owners: usize,
    pub(super) others: usize,
    pub(super) scale: f32,
    /// What the gradient of the scores is multiplied by.
    pub(super) back_scale: f32,
}
