//! The matrix product, with a bias and an adapter's thin product added on its way out.

use burn::tensor::{DType, Shape};
use cubecl::prelude::*;

use super::buffer::grid;
use super::factor::{Extent, Factor, Form, Load, Share};
use super::tiles::{Engine, Panel, Step, Sums};
use super::{Buffer, sums};

/// A product with too few blocks to fill the device is split along its depth, into layers of at least this.
const LAYER: usize = 256;
/// Below this depth, the launch that adds up the layers costs more than they save.
const DEEP: usize = 2048;

/// All tensors are of one type, and the result has it too.
#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    pub(super) factors: [Factor<'a>; 2],
    /// Two more, which lie as those do.
    pub(super) thin: Option<[Factor<'a>; 2]>,
    pub(super) bias: Option<&'a Buffer>,
    /// For pictures, the pixels of one. The result's rows then lie in runs, as a factor's lines do, and each has a bias.
    pub(super) pixels: Option<usize>,
    pub(super) scale: f32,
}

/// How a cube takes its square block of the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Block {
    engine: Engine,
    /// Down and across.
    teams: [usize; 2],
    /// Of each team, down and across.
    tiles: [usize; 2],
}

impl Block {
    fn side(self) -> usize {
        self.teams[0] * self.tiles[0] * self.engine.side
    }

    fn units(self) -> usize {
        self.teams[0] * self.teams[1] * self.engine.team
    }

    /// That of a panel. Without tensor cores, a cube stays within 32 KB of shared memory.
    fn depth(self) -> usize {
        self.engine.side * if self.engine.has_cores { 8 / self.tiles[0] } else { 1 }
    }

    fn count(self, [rows, columns]: [usize; 2]) -> usize {
        rows.div_ceil(self.side()) * columns.div_ceil(self.side())
    }
}

#[derive(CubeType, CubeLaunch)]
struct Output {
    rows: usize,
    columns: usize,
    run: usize,
    /// From one row's bias to the next, and the same for columns. Without a bias both are zero.
    bias_down: usize,
    bias_across: usize,
    scale: f32,
    /// The depth is split into layers, each with a result of its own.
    layers: usize,
    layer: usize,
}

impl<'a> Product<'a> {
    pub(super) fn of(left: Factor<'a>, right: Factor<'a>) -> Self {
        Self { factors: [left, right], thin: None, bias: None, pixels: None, scale: 1.0 }
    }

    pub(super) fn result(self, shape: impl Into<Shape>) -> Buffer {
        let any = self.factors[0].values;
        self.written_to(any.empty(shape, any.dtype()))
    }

    pub(super) fn written_to(self, result: Buffer) -> Buffer {
        let [left, right] = self.factors;
        let ([rows, depth], [columns, _], any) = (left.size(), right.size(), left.values);
        let (block, layers) = plan(any, [rows, columns], depth);
        let layer = depth.div_ceil(layers).next_multiple_of(block.depth());
        let layers = depth.div_ceil(layer);
        let target =
            if layers > 1 { any.empty([layers, rows * columns], DType::F32) } else { result.clone() };

        let vector_size = |factor: Factor<'_>| match factor.patches {
            Some(_) => 1,
            None => block.engine.vector_size(factor.values, factor.run),
        };
        let [bias_down, bias_across] =
            [self.pixels.is_some(), self.pixels.is_none()].map(|own| usize::from(own && self.bias.is_some()));
        let (run, [thin_left, thin_right]) =
            (self.pixels.unwrap_or(columns), self.thin.unwrap_or(self.factors));
        multiply::launch(
            any.client(),
            grid(layers * block.count([rows, columns])),
            CubeDim::new_1d(block.units() as u32),
            vector_size(left),
            vector_size(right),
            left.values.arg(),
            left.extent(),
            right.values.arg(),
            right.extent(),
            thin_left.values.arg(),
            thin_left.extent(),
            thin_right.values.arg(),
            thin_right.extent(),
            self.bias.unwrap_or(any).arg(),
            target.arg(),
            OutputLaunch::new(rows, columns, run, bias_down, bias_across, self.scale, layers, layer),
            self.factors.map(Factor::form),
            self.thin.is_some(),
            block,
            [any.element(), target.element()],
        );
        if layers > 1 {
            sums::of_layers(&target, &result);
        }
        result
    }
}

/// The block, and how many layers fill the device.
fn plan(factor: &Buffer, size: [usize; 2], depth: usize) -> (Block, usize) {
    let (engine, hardware) = (Engine::of(factor), &factor.client().properties().hardware);
    let processors = hardware.num_streaming_multiprocessors.unwrap_or(8) as usize;
    let (small, large) =
        (Block { engine, teams: [2, 2], tiles: [2, 2] }, Block { engine, teams: [2, 4], tiles: [4, 2] });
    let most_layers = if depth < DEEP { 1 } else { depth / LAYER };
    let is_large = engine.has_cores
        && size[0].min(size[1]) >= large.side()
        && large.count(size) * most_layers.div_ceil(4) >= processors;
    let (block, wanted) = if is_large { (large, 2 * processors) } else { (small, 3 * processors) };
    (block, (wanted / block.count(size)).clamp(1, most_layers))
}

#[cube(launch)]
fn multiply<E: Float, O: Float, L: Size, R: Size>(
    left: &[Vector<E, L>],
    left_extent: &Extent,
    right: &[Vector<E, R>],
    right_extent: &Extent,
    thin_left: &[Vector<E, Const<1>>],
    thin_left_extent: &Extent,
    thin_right: &[Vector<E, Const<1>>],
    thin_right_extent: &Extent,
    bias: &[E],
    out: &mut [O],
    output: &Output,
    #[comptime] forms: [Form; 2],
    #[comptime] has_thin: bool,
    #[comptime] block: Block,
    #[define(E, O)] _types: [ElemType; 2],
) {
    let side = comptime!(block.side());
    let (down, across) = (output.rows.div_ceil(side), output.columns.div_ceil(side));
    let layer = CUBE_POS / (down * across);
    if layer >= output.layers {
        terminate!();
    }
    let team = UNIT_POS as usize / comptime!(block.engine.team);
    let place = Place {
        row: CUBE_POS / across % down * side,
        column: CUBE_POS % across * side,
        team_row: team / comptime!(block.teams[1]) * comptime!(side / block.teams[0]),
        team_column: team % comptime!(block.teams[1]) * comptime!(side / block.teams[1]),
    };

    let mut sums = Sums::new(comptime!(block.tiles[0]), comptime!(block.tiles[1]), comptime!(block.engine));
    let (start, runs_deep) = (layer * output.layer, comptime!(forms[0].runs_deep));
    let end = (start + output.layer).min(left_extent.depth(runs_deep));
    let step = comptime!(block.depth());
    add(&mut sums, left, left_extent, right, right_extent, &place, start, end, step, forms, block);
    if has_thin {
        let end = select(layer == 0, thin_left_extent.depth(runs_deep), 0usize);
        let (a, b, step) = (thin_left_extent, thin_right_extent, comptime!(block.engine.side));
        add(&mut sums, thin_left, a, thin_right, b, &place, 0usize, end, step, forms, block);
    }
    write(&sums, bias, out, output, &place, layer, block);
}

/// Where a cube's block starts in the result, and a team's part in that block.
#[derive(CubeType)]
struct Place {
    row: usize,
    column: usize,
    team_row: usize,
    team_column: usize,
}

/// Adds the product from the depth `start` to the `end`, a `step` at a time.
#[cube]
fn add<E: Float, L: Size, R: Size>(
    sums: &mut Sums,
    left: &[Vector<E, L>],
    left_extent: &Extent,
    right: &[Vector<E, R>],
    right_extent: &Extent,
    place: &Place,
    start: usize,
    end: usize,
    #[comptime] step: usize,
    #[comptime] forms: [Form; 2],
    #[comptime] block: Block,
) {
    let loads = comptime!(forms.map(|form| Load::new(form, [block.side(), step], block.units())));
    let engine = comptime!(block.engine);
    let mut left_panel = Panel::<E, L>::new(comptime!(loads[0].lines), comptime!(loads[0].length), engine);
    let mut right_panel = Panel::<E, R>::new(comptime!(loads[1].lines), comptime!(loads[1].length), engine);
    let mut left_share = Share::<E, L>::new(comptime!(loads[0]));
    let mut right_share = Share::<E, R>::new(comptime!(loads[1]));
    // Each turn fetches a step's panels while it multiplies those of the step before.
    let steps = (end - start).div_ceil(step);
    for turn in 0..steps + 1 {
        if turn < steps {
            left_share.fetch(left, left_extent, place.row, start + turn * step);
            right_share.fetch(right, right_extent, place.column, start + turn * step);
        }
        if turn > 0 {
            let whole = comptime!(Step { depth: step, run_deep: forms.map(|form| form.runs_deep) });
            sums.add(&left_panel, place.team_row, &right_panel, place.team_column, whole);
        }
        if turn < steps {
            sync_cube();
            left_share.hand_over(&mut left_panel);
            right_share.hand_over(&mut right_panel);
            sync_cube();
        }
    }
}

/// A team's tiles go through shared memory, a row of them at a time.
#[cube]
fn write<E: Float, O: Float>(
    sums: &Sums,
    bias: &[E],
    out: &mut [O],
    output: &Output,
    place: &Place,
    layer: usize,
    #[comptime] block: Block,
) {
    let (side, team) = (comptime!(block.engine.side), comptime!(block.engine.team));
    let width = comptime!(block.tiles[1] * side);
    let (lanes, stride) = (comptime!(width.min(team)), comptime!(width + 4));
    let mut scratch =
        Shared::<[f32]>::new_aligned_slice(comptime!(block.units() / team * side * stride), 32usize);
    let (own, lane) = (UNIT_POS as usize / team * side * stride, UNIT_POS as usize % team);
    let has_bias = (layer == 0) & (output.bias_down + output.bias_across > 0);
    #[unroll]
    for i in 0..comptime!(block.tiles[0]) {
        sync_cube();
        #[unroll]
        for j in 0..comptime!(block.tiles[1]) {
            sums.store(i, j, &mut scratch, own + j * side, stride);
        }
        sync_cube();
        for x in range_stepped(lane % lanes, width, lanes) {
            let column = place.column + place.team_column + x;
            let run = layer * (output.columns / output.run) + column / output.run;
            let top = run * output.rows * output.run + column % output.run;
            #[unroll]
            for turn in 0..comptime!(side * lanes / team) {
                let y = lane / lanes + turn * comptime!(team / lanes);
                let row = place.row + place.team_row + i * side + y;
                if (row < output.rows) & (column < output.columns) {
                    let mut sum = scratch[own + y * stride + x] * output.scale;
                    if has_bias {
                        sum += f32::cast_from(bias[row * output.bias_down + column * output.bias_across]);
                    }
                    out[top + row * output.run] = O::cast_from(sum);
                }
            }
        }
    }
}
