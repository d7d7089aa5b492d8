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

/// How a cube takes its block of the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Block {
    engine: Engine,
    /// Down and across.
    teams: [usize; 2],
    /// Of each team, down and across.
    tiles: [usize; 2],
    /// Of a panel.
    depth: usize,
}

impl Block {
    fn size(self) -> [usize; 2] {
        [0, 1].map(|axis| self.teams[axis] * self.tiles[axis] * self.engine.side)
    }

    fn units(self) -> usize {
        self.teams[0] * self.teams[1] * self.engine.team
    }

    fn count(self, [rows, columns]: [usize; 2]) -> usize {
        rows.div_ceil(self.size()[0]) * columns.div_ceil(self.size()[1])
    }
}

#[derive(CubeType, CubeLaunch)]
struct Output {
    rows: usize,
    columns: usize,
    run: usize,
    /// 1 or 0.
    has_bias: u32,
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
        let [left, right] = self.factors;
        let ([rows, depth], [columns, _], any) = (left.size(), right.size(), left.values);
        let (block, layers) = plan(self.factors, Engine::of(any));
        let layer = depth.div_ceil(layers).next_multiple_of(block.depth);
        let (layers, result) = (depth.div_ceil(layer), any.empty(shape, any.dtype()));
        let target =
            if layers > 1 { any.empty([layers, rows * columns], DType::F32) } else { result.clone() };

        let (run, [thin_left, thin_right]) =
            (self.pixels.unwrap_or(columns), self.thin.unwrap_or(self.factors));
        multiply::launch(
            any.client(),
            grid(layers * block.count([rows, columns])),
            CubeDim::new_1d(block.units() as u32),
            left.vector_size(block.engine),
            right.vector_size(block.engine),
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
            OutputLaunch::new(rows, columns, run, self.bias.is_some().into(), self.scale, layers, layer),
            self.factors.map(Factor::form),
            self.thin.is_some(),
            self.pixels.is_some(),
            block,
            [any.element(), target.element()],
        );
        if layers > 1 {
            sums::of_layers(&target, &result);
        }
        result
    }
}

/// The block for these `factors`, and how many layers fill the device. The sizes are the fastest of six on an H100.
fn plan(factors: [Factor<'_>; 2], engine: Engine) -> (Block, usize) {
    let ([rows, depth], [columns, _]) = (factors[0].size(), factors[1].size());
    let hardware = &factors[0].values.client().properties().hardware;
    let processors = hardware.num_streaming_multiprocessors.unwrap_or(8) as usize;
    let most_layers = if depth < DEEP { 1 } else { depth / LAYER };
    let block = |teams, tiles, depth| Block { engine, teams, tiles, depth };
    let tall = block([2, 2], [4, 2], 2 * engine.side);
    let is_thin = |short: usize, other: Factor<'_>| short <= engine.side && other.vector_size(engine) > 1;
    // A line of a panel must have no more loads than the cube has units.
    let can_be_tall = rows >= tall.size()[0] && (factors[0].runs_deep || tall.size()[0] <= tall.units());
    // Each with how many cubes a processor should get.
    let (block, cubes) = if !engine.has_cores {
        (block([2, 2], [2, 2], engine.side), 3)
    } else if is_thin(columns, factors[0]) {
        // An adapter's products wait for their loads, so their steps are long.
        (block([4, 1], [1, 1], 4 * engine.team), 1)
    } else if is_thin(rows, factors[1]) {
        (block([1, 4], [1, 1], 4 * engine.team), 1)
    } else if can_be_tall && tall.count([rows, columns]) * most_layers >= processors {
        (tall, 3)
    } else {
        (block([2, 2], [2, 2], 2 * engine.side), 3)
    };
    (block, (cubes * processors / block.count([rows, columns])).clamp(1, most_layers))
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
    #[comptime] is_pictures: bool,
    #[comptime] block: Block,
    #[define(E, O)] _types: [ElemType; 2],
) {
    let (height, width) = (comptime!(block.size()[0]), comptime!(block.size()[1]));
    let (down, across) = (output.rows.div_ceil(height), output.columns.div_ceil(width));
    let layer = CUBE_POS / (down * across);
    if layer >= output.layers {
        terminate!();
    }
    let team = UNIT_POS as usize / comptime!(block.engine.team);
    let place = Place {
        row: CUBE_POS / across % down * height,
        column: CUBE_POS % across * width,
        team_row: team / comptime!(block.teams[1]) * comptime!(height / block.teams[0]),
        team_column: team % comptime!(block.teams[1]) * comptime!(width / block.teams[1]),
    };

    let mut sums = Sums::new(comptime!(block.tiles[0]), comptime!(block.tiles[1]), comptime!(block.engine));
    let (start, runs_deep) = (layer * output.layer, comptime!(forms[0].runs_deep));
    let end = (start + output.layer).min(left_extent.depth(runs_deep));
    let step = comptime!(block.depth);
    add(&mut sums, left, left_extent, right, right_extent, &place, start, end, step, forms, block);
    if has_thin {
        let end = select(layer == 0, thin_left_extent.depth(runs_deep), 0usize);
        let (a, b, step) = (thin_left_extent, thin_right_extent, comptime!(block.engine.side));
        add(&mut sums, thin_left, a, thin_right, b, &place, 0usize, end, step, forms, block);
    }
    write(&sums, bias, out, output, &place, layer, is_pictures, block);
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
    let loads = comptime!([0, 1].map(|own| Load::new(forms[own], [block.size()[own], step], block.units())));
    let engine = comptime!(block.engine);
    let mut left_panel = Panel::<E, L>::new(comptime!(loads[0].lines), comptime!(loads[0].length), engine);
    let mut right_panel = Panel::<E, R>::new(comptime!(loads[1].lines), comptime!(loads[1].length), engine);
    let mut left_share = Share::<E, L>::new(comptime!(loads[0]));
    let mut right_share = Share::<E, R>::new(comptime!(loads[1]));
    // Each turn fetches a step's panels while it multiplies those of the step before.
    for turn in 0..(end - start).div_ceil(step) + 1 {
        left_share.fetch(left, left_extent, place.row, start + turn * step);
        right_share.fetch(right, right_extent, place.column, start + turn * step);
        if turn > 0 {
            let whole = comptime!(Step { depth: step, run_deep: forms.map(|form| form.runs_deep) });
            sums.add(&left_panel, place.team_row, &right_panel, place.team_column, whole);
        }
        sync_cube();
        left_share.hand_over(&mut left_panel);
        right_share.hand_over(&mut right_panel);
        sync_cube();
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
    #[comptime] is_pictures: bool,
    #[comptime] block: Block,
) {
    let (side, team) = (comptime!(block.engine.side), comptime!(block.engine.team));
    let width = comptime!(block.tiles[1] * side);
    let (lanes, stride) = (comptime!(width.min(team)), comptime!(width + 4));
    let mut scratch =
        Shared::<[f32]>::new_aligned_slice(comptime!(block.units() / team * side * stride), 32usize);
    let (own, lane) = (UNIT_POS as usize / team * side * stride, UNIT_POS as usize % team);
    let has_bias = (layer == 0) & (output.has_bias == 1);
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
                let is_inside = (row < output.rows) & (column < output.columns);
                let own_bias = bias[select(
                    has_bias,
                    if is_pictures { row.min(output.rows - 1) } else { column.min(output.columns - 1) },
                    0usize,
                )];
                let sum = scratch[own + y * stride + x] * output.scale
                    + select(has_bias, f32::cast_from(own_bias), 0.0f32);
                if is_inside {
                    out[top + row * output.run] = O::cast_from(sum);
                }
            }
        }
    }
}
