//! Views of matrices, and the innermost loop of their product.

#![allow(
    unsafe_code,
    reason = "a tile is a rectangle of a slice, and bounds are checked once for a whole product"
)]

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::vectorised;

/// The width of a *panel*, in which a right factor is laid out: `[columns / PANEL, depth, PANEL]`.
pub(crate) const PANEL: usize = 64;
/// The rows whose sums are in registers at once.
const ROWS: usize = 6;
/// The elements of a cache line.
const LINE: usize = 16;
/// How many rows of a panel ahead of the product they are asked for.
const AHEAD: usize = 8;
/// The same for the rows of a matrix that is copied.
pub(super) const ROWS_AHEAD: usize = 4;
/// Where to prefetch to, as x86's hints `T0` and `T1`.
const FIRST_CACHE: i32 = 3;
const SECOND_CACHE: i32 = 2;

#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    data: &'a [f32],
    pub(crate) shape: [usize; 2],
    steps: [usize; 2],
}

impl<'a> Matrix<'a> {
    /// Rows of this many `columns`, one after the other.
    pub(crate) fn new(data: &'a [f32], columns: usize) -> Self {
        Self { data, shape: [data.len() / columns, columns], steps: [columns, 1] }
    }

    pub(crate) fn transposed(self) -> Self {
        Self { data: self.data, shape: [self.shape[1], self.shape[0]], steps: [self.steps[1], self.steps[0]] }
    }

    pub(crate) fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(
            !rows.is_empty()
                && !columns.is_empty()
                && rows.end <= self.shape[0]
                && columns.end <= self.shape[1]
        );
        let data = &self.data[rows.start * self.steps[0] + columns.start * self.steps[1]..];
        Self { data, shape: [rows.len(), columns.len()], steps: self.steps }
    }

    pub(crate) fn has_whole_rows(&self) -> bool {
        self.steps[1] == 1
    }

    /// It must [have whole rows](Self::has_whole_rows).
    #[inline(always)]
    pub(crate) fn row(&self, row: usize) -> &'a [f32] {
        &self.data[row * self.steps[0]..][..self.shape[1]]
    }

    /// The `row` may lie past the last one.
    #[inline(always)]
    fn prefetch_row(&self, row: usize) {
        prefetch_all(self.data.get(row * self.steps[0]..row * self.steps[0] + self.shape[1]).unwrap_or(&[]));
    }

    /// Copies it to rows that begin `step` apart.
    pub(crate) fn copy_to(self, target: &mut [f32], step: usize) {
        let [rows, columns] = self.shape;
        if self.has_whole_rows() {
            return (0..rows).for_each(|row| target[row * step..][..columns].copy_from_slice(self.row(row)));
        }
        let turned = self.transposed();
        for first in (0..columns / 8 * 8).step_by(8) {
            let sources: [&[f32]; 8] = std::array::from_fn(|index| &turned.row(first + index)[..rows]);
            (first + 8..first + 16).for_each(|next| turned.prefetch_row(next));
            for row in 0..rows {
                target[row * step + first..][..8]
                    .copy_from_slice(&std::array::from_fn::<_, 8, _>(|index| sources[index][row]));
            }
        }
        for column in columns / 8 * 8..columns {
            turned
                .row(column)
                .iter()
                .enumerate()
                .for_each(|(row, &value)| target[row * step + column] = value);
        }
    }

    /// Itself if it has whole rows, and otherwise a copy in the `scratch` whose columns lie next to each other.
    pub(crate) fn compact(self, scratch: &'a mut Panels) -> Self {
        if self.has_whole_rows() {
            return self;
        }
        let [rows, columns] = self.shape;
        let memory = scratch.flat(rows * columns);
        self.transposed().copy_to(memory, rows);
        Self::new(memory, rows).transposed()
    }

    /// Lays it out in panels.
    pub(crate) fn pack(self, panels: &mut Panels) {
        let [depth, columns] = self.shape;
        if self.has_whole_rows() && columns > PANEL {
            return self.pack_by_rows(panels.resized(depth, columns).as_chunks_mut().0);
        }
        for (first, panel) in
            (0..columns).step_by(PANEL).zip(panels.resized(depth, columns).chunks_mut(depth * PANEL))
        {
            self.part(0..depth, first..columns.min(first + PANEL)).copy_to(panel, PANEL);
        }
    }

    /// The same in one pass over its memory, and not one for each panel.
    fn pack_by_rows(self, panels: &mut [[f32; PANEL]]) {
        let depth = self.shape[0];
        vectorised(
            #[inline(always)]
            || {
                for level in 0..depth {
                    self.prefetch_row(level + ROWS_AHEAD);
                    let (whole, rest) = self.row(level).as_chunks();
                    for (panel, own) in whole.iter().enumerate() {
                        panels[panel * depth + level] = *own;
                    }
                    if !rest.is_empty() {
                        panels[whole.len() * depth + level][..rest.len()].copy_from_slice(rest);
                    }
                }
            },
        );
    }
}

/// Memory for panels that begins on a cache line. Columns past a matrix's last hold anything.
pub(crate) struct Panels {
    memory: Vec<f32>,
    used: Range<usize>,
}

/// The most elements that a thread keeps of one [`Panels`].
const MOST_SPARE: usize = 1 << 19;

thread_local! {
    /// The memory of this thread's earlier panels. Clearing new memory takes longer than a small product.
    static SPARE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

impl Default for Panels {
    fn default() -> Self {
        Self { memory: SPARE.with_borrow_mut(Vec::pop).unwrap_or_default(), used: 0..0 }
    }
}

impl Drop for Panels {
    fn drop(&mut self) {
        if self.memory.len() <= MOST_SPARE {
            SPARE.with_borrow_mut(|spare| spare.push(std::mem::take(&mut self.memory)));
        }
    }
}

impl Panels {
    pub(crate) fn resized(&mut self, depth: usize, columns: usize) -> &mut [f32] {
        let length = depth * columns.next_multiple_of(PANEL);
        if self.memory.len() < length + LINE {
            self.memory = vec![0.0; length + LINE];
        }
        let start = self.memory.as_ptr().align_offset(4 * LINE).min(LINE);
        self.used = start..start + length;
        &mut self.memory[self.used.clone()]
    }

    /// Room for this many values in any layout.
    pub(crate) fn flat(&mut self, count: usize) -> &mut [f32] {
        &mut self.resized(1, count)[..count]
    }

    pub(crate) fn get(&self) -> &[f32] {
        &self.memory[self.used.clone()]
    }

    pub(crate) fn get_mut(&mut self) -> &mut [f32] {
        &mut self.memory[self.used.clone()]
    }
}

/// A rectangle of a matrix, to which nothing else has access.
pub(crate) struct Tile<'a, T = f32> {
    start: *mut T,
    pub(crate) shape: [usize; 2],
    step: usize,
    owner: PhantomData<&'a mut [T]>,
}

// SAFETY: it stands for `&mut [T]` of its rows.
unsafe impl<T: Send> Send for Tile<'_, T> {}

impl<'a, T> Tile<'a, T> {
    /// Rows of this many `columns`, one after the other.
    pub(crate) fn new(data: &'a mut [T], columns: usize) -> Self {
        Self {
            start: data.as_mut_ptr(),
            shape: [data.len() / columns, columns],
            step: columns,
            owner: PhantomData,
        }
    }

    /// Cuts it into tiles of at most this shape, row by row, each with the place of its first element.
    pub(crate) fn grid(self, [height, width]: [usize; 2]) -> impl Iterator<Item = ([usize; 2], Self)> {
        let Self { start, shape: [rows, columns], step, owner } = self;
        let places = (0..rows)
            .step_by(height)
            .flat_map(move |row| (0..columns).step_by(width).map(move |column| [row, column]));
        places.map(move |[row, column]| {
            let shape = [height.min(rows - row), width.min(columns - column)];
            ([row, column], Tile { start: start.wrapping_add(row * step + column), shape, step, owner })
        })
    }

    /// Its first `columns`.
    pub(crate) fn narrowed(self, columns: usize) -> Self {
        Self { shape: [self.shape[0], columns.min(self.shape[1])], ..self }
    }

    pub(crate) fn part(&mut self, rows: Range<usize>, columns: Range<usize>) -> Tile<'_, T> {
        assert!(rows.end <= self.shape[0] && columns.end <= self.shape[1]);
        let start = self.start.wrapping_add(rows.start * self.step + columns.start);
        Tile { start, shape: [rows.len(), columns.len()], step: self.step, owner: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn row(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.shape[0]);
        // SAFETY: the row lies in the slice that the tile was cut from, and in no other tile.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.step), self.shape[1]) }
    }
}

impl Tile<'_> {
    /// Becomes `left` times the matrix in `panels`, or if it `adds`, grows by that.
    pub(crate) fn multiply(self, left: Matrix<'_>, panels: &[f32], adds: bool) {
        pulp::Arch::new().dispatch(Product::<false>::new(self, left, panels, adds));
    }

    /// The same for one panel, while the next one in memory is brought into the second-level cache.
    pub(crate) fn multiply_in_sequence(self, left: Matrix<'_>, panels: &[f32], adds: bool) {
        pulp::Arch::new().dispatch(Product::<true>::new(self, left, panels, adds));
    }
}

pub(super) struct Product<'a, const FETCHES_NEXT: bool> {
    out: Tile<'a>,
    left: Matrix<'a>,
    panels: &'a [f32],
    adds: bool,
}

impl<const FETCHES_NEXT: bool> WithSimd for Product<'_, FETCHES_NEXT> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        self.run(
            simd,
            #[inline(always)]
            |left, right, sums| simd.mul_add_e_f32s(left, right, sums),
        );
    }
}

impl<'a, const FETCHES_NEXT: bool> Product<'a, FETCHES_NEXT> {
    pub(super) fn new(out: Tile<'a>, left: Matrix<'a>, panels: &'a [f32], adds: bool) -> Self {
        Self { out, left, panels, adds }
    }

    /// `mul_add` takes a vector of either factor and one of sums, and gives the new sums.
    #[inline(always)]
    pub(super) fn run<S: Simd>(
        mut self,
        simd: S,
        mul_add: impl Fn(S::f32s, S::f32s, S::f32s) -> S::f32s + Copy,
    ) {
        let ([rows, columns], [own_rows, depth], [down, along]) =
            (self.out.shape, self.left.shape, self.left.steps);
        assert!(
            rows == own_rows
                && rows > 0
                && depth > 0
                && (rows - 1) * down + (depth - 1) * along < self.left.data.len()
        );
        assert!(
            self.panels.len() >= depth * columns.next_multiple_of(PANEL)
                && PANEL.is_multiple_of(4 * S::F32_LANES)
        );
        let most = if S::REGISTER_COUNT >= 32 { 4 } else { 2 };
        for row in (0..rows).step_by(ROWS) {
            for column in (0..columns).step_by(most * S::F32_LANES) {
                // Each block asks for its share of the next rows of a left factor that is read where it lies.
                if along == 1 && down > depth {
                    let share =
                        |column: usize| (depth * column.min(columns) / columns).next_multiple_of(LINE);
                    for next in row + ROWS..row + 2 * ROWS {
                        let levels = (share(column)..share(column + most * S::F32_LANES)).step_by(LINE);
                        levels.for_each(|level| {
                            prefetch::<SECOND_CACHE>(
                                self.left.data.as_ptr().wrapping_add(next * down + level),
                            )
                        });
                    }
                }
                match (columns - column).div_ceil(S::F32_LANES).min(most) {
                    1 => self.block::<S, 1>(simd, mul_add, row, column),
                    2 => self.block::<S, 2>(simd, mul_add, row, column),
                    3 => self.block::<S, 3>(simd, mul_add, row, column),
                    _ => self.block::<S, 4>(simd, mul_add, row, column),
                }
            }
        }
    }

    /// Six rows of `N` vectors. Past the last row it computes that one again, and stores nothing.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "the indices name registers")]
    fn block<S: Simd, const N: usize>(
        &mut self,
        simd: S,
        mul_add: impl Fn(S::f32s, S::f32s, S::f32s) -> S::f32s,
        row: usize,
        column: usize,
    ) {
        let ([rows, depth], [down, along], lanes) = (self.left.shape, self.left.steps, S::F32_LANES);
        let mut left = [self.left.data.as_ptr(); ROWS];
        for index in 0..ROWS {
            left[index] = left[index].wrapping_add((row + index).min(rows - 1) * down);
        }
        let right = self.panels[column / PANEL * depth * PANEL + column % PANEL..].as_ptr();
        for index in 0..ROWS {
            let out = self.out.start.wrapping_add((row + index) * self.out.step + column);
            (0..N * lanes)
                .step_by(LINE)
                .for_each(|offset| prefetch::<SECOND_CACHE>(out.wrapping_add(offset)));
        }
        // The first blocks of rows each ask for one column of cache lines of the next panel.
        let next =
            self.panels.as_ptr().wrapping_add(depth * PANEL + (row / ROWS * LINE).min(self.out.shape[1] - 1));
        let mut sums = [[simd.splat_f32s(0.0); N]; ROWS];
        for level in 0..depth {
            // SAFETY: `run` has checked both factors, and the vectors of a block lie in one panel.
            let vectors = unsafe { right.add(level * PANEL).cast::<[S::f32s; N]>().read_unaligned() };
            // A narrow block reads only a part of each row, and the processor does not foresee that soon enough.
            if N * lanes < PANEL {
                prefetch::<FIRST_CACHE>(right.wrapping_add((level + AHEAD) * PANEL));
            }
            if FETCHES_NEXT {
                prefetch::<SECOND_CACHE>(next.wrapping_add(level * PANEL));
            }
            for index in 0..ROWS {
                // SAFETY: as above.
                let factor = simd.splat_f32s(unsafe { *left[index].add(level * along) });
                for vector in 0..N {
                    sums[index][vector] = mul_add(factor, vectors[vector], sums[index][vector]);
                }
            }
        }
        if row + ROWS > rows || column + N * lanes > self.out.shape[1] {
            return self.store_at_an_edge(simd, sums, row, column);
        }
        // With no bounds to check in these loops, the sums stay in their registers.
        for index in 0..ROWS {
            for vector in 0..N {
                let place = (row + index) * self.out.step + column + vector * lanes;
                // SAFETY: the whole block lies in the tile.
                unsafe {
                    let (out, sum) = (self.out.start.add(place).cast::<S::f32s>(), sums[index][vector]);
                    out.write_unaligned(if self.adds {
                        simd.add_f32s(out.read_unaligned(), sum)
                    } else {
                        sum
                    });
                }
            }
        }
    }

    /// Stores those of a block's `sums` that lie in the tile.
    #[inline(always)]
    fn store_at_an_edge<S: Simd, const N: usize>(
        &mut self,
        simd: S,
        sums: [[S::f32s; N]; ROWS],
        row: usize,
        column: usize,
    ) {
        for (row, sums) in (row..self.out.shape[0]).zip(sums) {
            for (out, sum) in self.out.row(row)[column..].chunks_mut(S::F32_LANES).zip(sums) {
                match S::as_mut_simd_f32s(out) {
                    ([whole], _) => *whole = if self.adds { simd.add_f32s(*whole, sum) } else { sum },
                    (_, rest) => {
                        let sum =
                            if self.adds { simd.add_f32s(simd.partial_load_f32s(rest), sum) } else { sum };
                        simd.partial_store_f32s(rest, sum);
                    }
                }
            }
        }
    }
}

/// Asks for `values` to be brought into the second-level cache.
#[inline(always)]
pub(crate) fn prefetch_all<T>(values: &[T]) {
    values.chunks(4 * LINE / size_of::<T>()).for_each(|line| prefetch::<SECOND_CACHE>(line.as_ptr().cast()));
}

#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
fn prefetch<const CACHE: i32>(place: *const f32) {
    // SAFETY: it reads nothing, so any address will do.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<CACHE>(place.cast());
    }
}
