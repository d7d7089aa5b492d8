//! Products of panels in shared memory, which the matrix product and attention are made of.

use burn::tensor::DType;
use cubecl::cmma::{self, Matrix, MatrixIdent, MatrixLayout};
use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::*;

use super::Buffer;

/// What multiplies square tiles: a team of units, with tensor cores or without.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Engine {
    pub(super) has_cores: bool,
    /// Of a tile.
    pub(super) side: usize,
    /// A multiple of the side. With tensor cores it is a plane.
    pub(super) team: usize,
}

impl Engine {
    /// Tensor cores take half precision only, since they would round f32.
    pub(super) fn of(factor: &Buffer) -> Self {
        let (properties, half) = (factor.client().properties(), factor.element());
        let team = properties.hardware.plane_size_max as usize;
        let is_usable = factor.dtype() != DType::F32 && properties.hardware.plane_size_min as usize == team;
        let sides = properties.features.matmul.cmma.iter().filter(|tile| {
            [tile.a_type, tile.b_type, tile.cd_type] == [half, half, ElemType::Float(FloatKind::F32)]
                && [tile.n, tile.k] == [tile.m; 2]
        });
        // The units of a cube must have equal shares of a panel.
        let suits =
            |&side: &usize| is_usable && team.is_multiple_of(side) && 4 * team <= side * side && side <= 16;
        match sides.map(|tile| tile.m as usize).filter(suits).max() {
            Some(side) => Self { has_cores: true, side, team },
            None => Self { has_cores: false, side: 16, team: 32 },
        }
    }

    /// Only tensor cores can read a panel of vectors.
    pub(super) fn vector_size(self, factor: &Buffer, length: usize) -> usize {
        if self.has_cores { factor.vector_size(length) } else { 1 }
    }

    /// From one line of a panel to the next. The gap puts neighbours in different banks.
    pub(super) fn stride(self, length: usize) -> usize {
        length + if self.has_cores { 8 } else { 1 }
    }
}

/// A part of a factor, in shared memory.
#[derive(CubeType)]
pub(super) struct Panel<E: Float, N: Size> {
    values: Shared<[Vector<E, N>]>,
    #[cube(comptime)]
    stride: usize,
}

#[cube]
impl<E: Float, N: Size> Panel<E, N> {
    pub(super) fn new(
        #[comptime] lines: usize,
        #[comptime] length: usize,
        #[comptime] engine: Engine,
    ) -> Self {
        let stride = comptime!(engine.stride(length));
        let size = N::value();
        Panel::<E, N> { values: Shared::new_aligned_slice(comptime!(lines * stride / size), 32usize), stride }
    }

    pub(super) fn put(&mut self, line: usize, place: usize, value: Vector<E, N>) {
        self.values[(line * self.stride + place) / N::value()] = value;
    }

    /// Where the element of a row of the left factor, or of a column of the right one, lies at this `depth`.
    fn index(&self, outer: usize, depth: usize, #[comptime] runs_deep: bool) -> usize {
        if runs_deep { outer * self.stride + depth } else { depth * self.stride + outer }
    }

    fn tile(
        &self,
        index: usize,
        #[comptime] role: MatrixIdent,
        #[comptime] runs_deep: bool,
        #[comptime] side: usize,
    ) -> Matrix<E> {
        let is_row_major = comptime!(runs_deep == (role == MatrixIdent::A));
        let layout = comptime!(if is_row_major { MatrixLayout::RowMajor } else { MatrixLayout::ColMajor });
        let mut tile = Matrix::<E>::from_value(role, side, side, side, layout, E::new(0.0f32));
        let (start, end) = (index / N::value(), self.values.len());
        cmma::load(&mut tile, &self.values[start..end], comptime!(self.stride as u32));
        tile
    }
}

/// The size of a product of two panels, and how they lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Step {
    pub(super) depth: usize,
    /// For the left panel and the right one: whether its lines run along the depth.
    pub(super) run_deep: [bool; 2],
}

/// A team's block of sums. Without tensor cores a unit holds, of each tile, a stretch of one column.
#[derive(CubeType)]
pub(super) struct Sums {
    tiles: Sequence<Matrix<f32>>,
    own: Array<f32>,
    #[cube(comptime)]
    rows: usize,
    #[cube(comptime)]
    columns: usize,
    #[cube(comptime)]
    engine: Engine,
}

#[cube]
impl Sums {
    /// Zeros in this many `rows` and `columns` of tiles.
    pub(super) fn new(
        #[comptime] rows: usize,
        #[comptime] columns: usize,
        #[comptime] engine: Engine,
    ) -> Self {
        let side = comptime!(engine.side);
        let count = comptime!(if engine.has_cores { 1 } else { rows * columns * side * side / engine.team });
        let mut tiles = Sequence::<Matrix<f32>>::new();
        let mut own = Array::<f32>::new(count);
        if comptime!(engine.has_cores) {
            #[unroll]
            for _ in 0..rows * columns {
                tiles.push(Matrix::<f32>::from_value(
                    MatrixIdent::Accumulator,
                    side,
                    side,
                    side,
                    MatrixLayout::Undefined,
                    0.0f32,
                ));
            }
        }
        #[unroll]
        for index in 0..count {
            own[index] = 0.0f32;
        }
        Sums { tiles, own, rows, columns, engine }
    }

    /// Adds the product of the `left` panel from this `row` on and the `right` one from this `column` on.
    pub(super) fn add<E: Float, L: Size, R: Size>(
        &mut self,
        left: &Panel<E, L>,
        row: usize,
        right: &Panel<E, R>,
        column: usize,
        #[comptime] step: Step,
    ) {
        let (rows, columns, side) =
            (comptime!(self.rows), comptime!(self.columns), comptime!(self.engine.side));
        let (left_deep, right_deep) = (comptime!(step.run_deep[0]), comptime!(step.run_deep[1]));
        if comptime!(self.engine.has_cores) {
            #[unroll]
            for k in 0..comptime!(step.depth / side) {
                let mut lefts = Sequence::<Matrix<E>>::new();
                #[unroll]
                for i in 0..rows {
                    let index = left.index(row + i * side, k * side, left_deep);
                    lefts.push(left.tile(index, MatrixIdent::A, left_deep, side));
                }
                #[unroll]
                for j in 0..columns {
                    let index = right.index(column + j * side, k * side, right_deep);
                    let tile = right.tile(index, MatrixIdent::B, right_deep, side);
                    #[unroll]
                    for i in 0..rows {
                        let sum = self.tiles.index(i * columns + j);
                        cmma::execute(lefts.index(i), &tile, sum, sum);
                    }
                }
            }
        } else {
            let stretch = comptime!(side * side / self.engine.team);
            let lane = UNIT_POS as usize % comptime!(self.engine.team);
            let (top, own_column) = (row + lane / side * stretch, column + lane % side);
            for k in 0..comptime!(step.depth) {
                let mut rights = Array::<f32>::new(columns);
                #[unroll]
                for j in 0..columns {
                    let index = right.index(own_column + j * side, k, right_deep);
                    rights[j] = f32::cast_from(right.values[index].extract(0usize));
                }
                #[unroll]
                for i in 0..rows * stretch {
                    let index = left.index(top + i / stretch * side + i % stretch, k, left_deep);
                    let factor = f32::cast_from(left.values[index].extract(0usize));
                    #[unroll]
                    for j in 0..columns {
                        self.own[i * columns + j] += factor * rights[j];
                    }
                }
            }
        }
    }

    /// Writes the tile in row `i` and column `j` to shared memory, from `start` on, with rows a `stride` apart.
    pub(super) fn store(
        &self,
        #[comptime] i: usize,
        #[comptime] j: usize,
        scratch: &mut Shared<[f32]>,
        start: usize,
        #[comptime] stride: usize,
    ) {
        let (columns, side) = (comptime!(self.columns), comptime!(self.engine.side));
        if comptime!(self.engine.has_cores) {
            let (tile, end) = (self.tiles.index(i * columns + j), scratch.len());
            cmma::store(&mut scratch[start..end], tile, comptime!(stride as u32), MatrixLayout::RowMajor);
        } else {
            let stretch = comptime!(side * side / self.engine.team);
            let lane = UNIT_POS as usize % comptime!(self.engine.team);
            #[unroll]
            for row in 0..stretch {
                scratch[start + (lane / side * stretch + row) * stride + lane % side] =
                    self.own[(i * stretch + row) * columns + j];
            }
        }
    }
}
