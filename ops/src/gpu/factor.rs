//! A factor of a product, and its way from a tensor to a panel. A convolution's patches are gathered on that way.

use cubecl::prelude::*;

use super::Buffer;
use super::tiles::{Engine, Panel};

/// A matrix of `lines` of one `length`. A line is made of runs, and all lines' first runs lie before all second ones.
///
/// So pictures `[B, C, H * W]` are a line for each channel.
#[derive(Clone, Copy)]
pub(super) struct Factor<'a> {
    pub(super) values: &'a Buffer,
    pub(super) lines: usize,
    pub(super) length: usize,
    pub(super) run: usize,
    /// Whether the product adds up along its lines, and not across them.
    pub(super) runs_deep: bool,
    pub(super) patches: Option<Patches>,
}

/// Makes a line of each tap of each channel of pictures. A run is the places of the window on one picture.
#[derive(Clone, Copy)]
pub(super) struct Patches {
    pub(super) window: Window,
    /// The places of the window in one row.
    pub(super) across: usize,
    /// Above and to the left.
    pub(super) padding: [usize; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Window {
    pub(super) size: [usize; 2],
    pub(super) stride: [usize; 2],
    /// Whether the pictures are a convolution's output, and the places those of its input.
    pub(super) is_transposed: bool,
}

/// What a kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Form {
    pub(super) runs_deep: bool,
    is_in_runs: bool,
    window: Option<Window>,
}

/// What it is told as it runs.
#[derive(CubeType, CubeLaunch)]
pub(super) struct Extent {
    lines: usize,
    length: usize,
    run: usize,
    across: usize,
    height: usize,
    width: usize,
    top: usize,
    left: usize,
}

impl<'a> Factor<'a> {
    /// The rows of `values`, to be added up along.
    pub(super) fn rows(values: &'a Buffer) -> Self {
        let length = values.dims()[values.dims().len() - 1];
        Self::runs(values, values.count() / length, length)
    }

    /// This many `lines`, in runs of this length, to be added up along.
    pub(super) fn runs(values: &'a Buffer, lines: usize, run: usize) -> Self {
        Self { values, lines, length: values.count() / lines, run, runs_deep: true, patches: None }
    }

    /// The same, added up the other way.
    pub(super) fn turned(self) -> Self {
        Self { runs_deep: !self.runs_deep, ..self }
    }

    /// The rows or the columns that it gives the product, and the depth.
    pub(super) fn size(self) -> [usize; 2] {
        if self.runs_deep { [self.lines, self.length] } else { [self.length, self.lines] }
    }

    /// The elements of one load.
    pub(super) fn vector_size(self, engine: Engine) -> usize {
        if self.patches.is_some() { 1 } else { engine.vector_size(self.values, self.run) }
    }

    pub(super) fn form(self) -> Form {
        let window = self.patches.map(|patches| patches.window);
        Form { runs_deep: self.runs_deep, is_in_runs: self.run != self.length, window }
    }

    pub(super) fn extent(self) -> ExtentLaunch {
        let Some(Patches { across, padding: [top, left], .. }) = self.patches else {
            return ExtentLaunch::new(self.lines, self.length, self.run, 0, 0, 0, 0, 0);
        };
        let (height, width) = (self.values.dims()[2], self.values.dims()[3]);
        ExtentLaunch::new(self.lines, self.length, self.run, across, height, width, top, left)
    }
}

/// The size of a panel, and the units that fill it. They are a multiple of the vectors in a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Load {
    pub(super) lines: usize,
    pub(super) length: usize,
    pub(super) units: usize,
    pub(super) form: Form,
}

impl Load {
    pub(super) fn new(form: Form, [outer, depth]: [usize; 2], units: usize) -> Self {
        let (lines, length) = if form.runs_deep { (outer, depth) } else { (depth, outer) };
        Self { lines, length, units, form }
    }
}

/// A unit's share of the next panel, which it holds while the last one is multiplied.
#[derive(CubeType)]
pub(super) struct Share<E: Float, N: Size> {
    held: Array<Vector<E, N>>,
    /// A bit for each of those: whether it lies inside the factor.
    inside: u32,
    line: usize,
    place: usize,
    #[cube(comptime)]
    lines_apart: usize,
    #[cube(comptime)]
    load: Load,
}

#[cube]
impl<E: Float, N: Size> Share<E, N> {
    pub(super) fn new(#[comptime] load: Load) -> Self {
        let size = N::value();
        let in_a_line = comptime!(load.length / size);
        let lines_apart = comptime!(load.units / in_a_line);
        comptime!(assert!(
            load.units == lines_apart * in_a_line
                && load.lines.is_multiple_of(lines_apart)
                && load.lines <= 32 * lines_apart,
            "the units must have equal shares of at most 32 loads"
        ));
        Share::<E, N> {
            held: Array::new(comptime!(load.lines / lines_apart)),
            inside: 0u32.runtime(),
            line: UNIT_POS as usize / in_a_line,
            place: UNIT_POS as usize % in_a_line * size,
            lines_apart,
            load,
        }
    }

    /// Of the panel that starts at this row or column and this `depth`. Beyond the factor there are zeros.
    pub(super) fn fetch(&mut self, values: &[Vector<E, N>], extent: &Extent, outer: usize, depth: usize) {
        let form = comptime!(self.load.form);
        let first_line = self.line + if comptime!(form.runs_deep) { outer } else { depth };
        let place = self.place + if comptime!(form.runs_deep) { depth } else { outer };
        let run = if comptime!(form.is_in_runs) { place / extent.run } else { 0usize.runtime() };
        let within = place - run * extent.run;
        self.inside = 0u32;
        #[unroll]
        for index in 0..comptime!(self.load.lines / self.lines_apart) {
            let line = first_line + index * comptime!(self.lines_apart);
            let (source, is_inside) = if comptime!(form.window.is_some()) {
                tap(extent, run, within, line, comptime!(form.window.unwrap()))
            } else {
                ((run * extent.lines + line) * extent.run + within, true.runtime())
            };
            // Nothing may look at the value yet, or the unit would wait for it.
            let is_inside = is_inside & (line < extent.lines) & (place < extent.length);
            self.held[index] = values[select(is_inside, source / N::value(), 0usize)];
            self.inside |= select(is_inside, comptime!(1u32 << index), 0u32);
        }
    }

    pub(super) fn hand_over(&self, panel: &mut Panel<E, N>) {
        #[unroll]
        for index in 0..comptime!(self.load.lines / self.lines_apart) {
            let line = self.line + index * comptime!(self.lines_apart);
            panel.put(line, self.place, self.held[index]);
            if self.inside & comptime!(1u32 << index) == 0 {
                panel.put(line, self.place, Vector::zeroed());
            }
        }
    }
}

/// Where the tap of this `line` reads, with the window at this `place` of a `picture`, and whether that is inside it.
#[cube]
fn tap(
    extent: &Extent,
    picture: usize,
    place: usize,
    line: usize,
    #[comptime] window: Window,
) -> (usize, bool) {
    let (wide, taps) = (comptime!(window.size[1]), comptime!(window.size[0] * window.size[1]));
    let (y, has_y) =
        reach(place / extent.across, line % taps / wide, extent.top, extent.height, 0usize, window);
    let (x, has_x) = reach(place % extent.across, line % wide, extent.left, extent.width, 1usize, window);
    let plane = picture * (extent.lines / taps) + line / taps;
    ((plane * extent.height + y) * extent.width + x, has_y & has_x)
}

/// The same along one `axis`.
#[cube]
fn reach(
    place: usize,
    tap: usize,
    padding: usize,
    size: usize,
    #[comptime] axis: usize,
    #[comptime] window: Window,
) -> (usize, bool) {
    let stride = comptime!(window.stride[axis]);
    if comptime!(window.is_transposed) {
        let padded = place + padding;
        let source = (padded - tap) / stride;
        (source, (padded >= tap) & (source * stride + tap == padded) & (source < size))
    } else {
        let padded = place * stride + tap;
        (padded - padding, (padded >= padding) & (padded < size + padding))
    }
}

#[cube]
impl Extent {
    pub(super) fn depth(&self, #[comptime] runs_deep: bool) -> usize {
        if runs_deep { self.length } else { self.lines }
    }
}
