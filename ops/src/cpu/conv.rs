//! A 2D convolution and its gradients, each as one product with patches that are gathered as they are needed.
//!
//! Where [`Winograd`] pays, it computes the output and the input's gradient.

use std::borrow::Cow;
use std::ops::Range;

use super::matrix::{Matrix, PANEL, Panels, ROWS_AHEAD};
use super::pairs::Arithmetic;
use super::product::{Factors, Left, Right};
use super::stored::Stored;
use super::stored_matrix::StoredMatrix;
use super::winograd::Winograd;
use super::{filled, spread, sums, zeros};

/// Whether a convolution may trade exact zeros for speed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Locality {
    /// A pixel depends on its own patch alone, and gives no other pixel any gradient.
    Exact,
    /// In a wide layer on the CPU, about a millionth of a pixel reaches others nearby, and likewise of its gradient.
    ///
    /// Only for a layer beside a group norm or the like, through which each pixel depends on all others anyway.
    /// Elsewhere the gate could take that trace for a gradient, or for a leak.
    Loose,
}

/// Without groups or dilation, and with padding below the kernel's size. All pairs are height and width.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Conv {
    pub(crate) inputs: usize,
    pub(crate) outputs: usize,
    pub(crate) size: [usize; 2],
    pub(crate) kernel: [usize; 2],
    pub(crate) stride: [usize; 2],
    /// Before and after.
    pub(crate) padding: [(usize, usize); 2],
    pub(crate) locality: Locality,
    /// Winograd's terms are always in f32, where they are quicker than pairs and lose fewer digits.
    pub(crate) arithmetic: Arithmetic,
}

impl Conv {
    pub(crate) fn output_size(&self) -> [usize; 2] {
        [0, 1].map(|axis| (self.padded_size()[axis] - self.kernel[axis]) / self.stride[axis] + 1)
    }

    pub(crate) fn forward(&self, x: &[f32], weight: Stored<'_>, bias: Option<&[f32]>) -> Vec<f32> {
        let (pixels, images) = (area(self.output_size()), x.chunks(self.inputs * area(self.size)));
        let start = |plane: usize| bias.map_or(0.0, |bias| bias[plane % self.outputs]);
        let mut out = filled(images.len() * self.outputs * pixels, pixels, start);
        if let Some(winograd) = self.winograd(weight, images.len(), false) {
            winograd.add_to(&mut out, x);
            return out;
        }
        let (weight, (taps, corners)) =
            (StoredMatrix::new(weight, self.inputs * area(self.kernel)), self.offsets());
        for (x, out) in images.zip(out.chunks_mut(self.outputs * pixels)) {
            let patches = Gather { data: &self.padded(x), rows: &taps, columns: &corners };
            self.factors(&weight, &patches).add_to(out, pixels);
        }
        out
    }

    /// It convolves the output's `gradient` with the kernel turned by half a circle.
    pub(crate) fn input_gradient(&self, gradient: &[f32], weight: Stored<'_>) -> Vec<f32> {
        if self.stride != [1, 1] {
            return self.strided_input_gradient(gradient, weight);
        }
        let (own, images) = (self.output_size(), gradient.chunks(self.outputs * area(self.output_size())));
        let mut out = zeros(images.len() * self.inputs * area(self.size));
        if let Some(winograd) = self.winograd(weight, images.len(), true) {
            winograd.add_to(&mut out, gradient);
            return out;
        }
        let frame = [0, 1].map(|axis| self.size[axis] + self.kernel[axis] - 1);
        let start = [0, 1].map(|axis| self.kernel[axis] - 1 - self.padding[axis].0);
        let mut taps = offsets(self.outputs, frame, self.kernel, [1, 1]);
        taps.chunks_mut(area(self.kernel)).for_each(<[usize]>::reverse);
        let (corners, weight) = (offsets(1, frame, self.size, [1, 1]), ByInput { weight, conv: self });

        for (gradient, out) in images.zip(out.chunks_mut(self.inputs * area(self.size))) {
            let data = &framed(gradient, own, frame, start);
            self.factors(&weight, &Gather { data, rows: &taps, columns: &corners })
                .add_to(out, area(self.size));
        }
        out
    }

    /// With a stride, most of that product would be with zeros. So this finds each patch's gradient, and adds those up.
    fn strided_input_gradient(&self, gradient: &[f32], weight: Stored<'_>) -> Vec<f32> {
        let (pixels, (taps, corners), frame) = (area(self.output_size()), self.offsets(), self.padded_size());
        let ([height, width], [top, left]) = (self.size, self.padding.map(|(before, _)| before));
        let mut out =
            Vec::with_capacity(gradient.len() / (self.outputs * pixels) * self.inputs * height * width);
        for gradient in gradient.chunks(self.outputs * pixels) {
            let (gradient, weight) =
                (Matrix::new(gradient, pixels).transposed(), StoredMatrix::new(weight, taps.len()));
            let patches = self.factors(&gradient, &weight).product([pixels, taps.len()]);
            let mut padded = zeros(self.inputs * area(frame));
            for (patch, corner) in patches.chunks(taps.len()).zip(&corners) {
                patch.iter().zip(&taps).for_each(|(value, tap)| padded[corner + tap] += value);
            }
            for plane in padded.chunks(area(frame)) {
                plane
                    .chunks(frame[1])
                    .skip(top)
                    .take(height)
                    .for_each(|row| out.extend(&row[left..][..width]));
            }
        }
        out
    }

    pub(crate) fn weight_gradient(&self, gradient: &[f32], x: &[f32]) -> Vec<f32> {
        let (pixels, (taps, corners)) = (area(self.output_size()), self.offsets());
        let mut out = zeros(self.outputs * taps.len());
        for (x, gradient) in
            x.chunks(self.inputs * area(self.size)).zip(gradient.chunks(self.outputs * pixels))
        {
            let patches = Gather { data: &self.padded(x), rows: &corners, columns: &taps };
            self.factors(&Matrix::new(gradient, pixels), &patches).add_to(&mut out, taps.len());
        }
        out
    }

    pub(crate) fn bias_gradient(&self, gradient: &[f32]) -> Vec<f32> {
        let mut out = vec![0.0; self.outputs];
        for (index, plane) in gradient.chunks(area(self.output_size())).enumerate() {
            out[index % self.outputs] += sums(plane, plane, |value, _| [value])[0] as f32;
        }
        out
    }

    fn factors<'a>(&self, left: &'a dyn Left, right: &'a dyn Right) -> Factors<'a> {
        Factors { left, right, arithmetic: self.arithmetic }
    }

    /// For the output, or if it `is_turned` for the input's gradient.
    fn winograd<'a>(&self, weight: Stored<'a>, images: usize, is_turned: bool) -> Option<Winograd<'a>> {
        if self.kernel != [3, 3] || self.stride != [1, 1] {
            return None;
        }
        let mut ends = [(self.inputs, self.size), (self.outputs, self.output_size())];
        let mut padding = self.padding.map(|(before, _)| before);
        if is_turned {
            ends.reverse();
            padding = padding.map(|before| 2 - before);
        }
        let [(inputs, input_size), (outputs, output_size)] = ends;
        let may_blur = self.locality == Locality::Loose;
        Some(Winograd {
            weight,
            is_turned,
            may_blur,
            images,
            inputs,
            outputs,
            input_size,
            output_size,
            padding,
        })
        .filter(Winograd::pays)
    }

    fn padded_size(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.padding[axis].0 + self.size[axis] + self.padding[axis].1)
    }

    fn padded<'a>(&self, image: &'a [f32]) -> Cow<'a, [f32]> {
        framed(image, self.size, self.padded_size(), self.padding.map(|(before, _)| before))
    }

    /// In a padded image, where each weight's element is from the corner of a patch, and where the corners are.
    fn offsets(&self) -> (Vec<usize>, Vec<usize>) {
        let frame = self.padded_size();
        (offsets(self.inputs, frame, self.kernel, [1, 1]), offsets(1, frame, self.output_size(), self.stride))
    }
}

fn area([height, width]: [usize; 2]) -> usize {
    height * width
}

/// The places of a grid of `points`, a `stride` apart, in each of some `planes` of the size `frame`.
fn offsets(planes: usize, frame: [usize; 2], points: [usize; 2], stride: [usize; 2]) -> Vec<usize> {
    let mut places = Vec::with_capacity(planes * area(points));
    for plane in 0..planes {
        for y in 0..points[0] {
            places.extend(
                (0..points[1]).map(|x| plane * area(frame) + y * stride[0] * frame[1] + x * stride[1]),
            );
        }
    }
    places
}

/// Planes of zeros of the size `frame`, with the pixels of those of this `size` from `start` on.
fn framed(planes: &[f32], size: [usize; 2], frame: [usize; 2], start: [usize; 2]) -> Cow<'_, [f32]> {
    if size == frame {
        return planes.into();
    }
    let mut out = zeros(planes.len() / area(size) * area(frame));
    let pairs = planes.chunks(area(size)).zip(out.chunks_mut(area(frame)));
    spread(4 * planes.len(), pairs, |(), (plane, out)| {
        for (y, row) in plane.chunks(size[1]).enumerate() {
            out[(start[0] + y) * frame[1] + start[1]..][..row.len()].copy_from_slice(row);
        }
    });
    out.into()
}

/// The matrix whose elements are at the sum of their row's and their column's offset.
struct Gather<'a> {
    data: &'a [f32],
    rows: &'a [usize],
    columns: &'a [usize],
}

impl Right for Gather<'_> {
    fn lay_out(&self, depth: Range<usize>, columns: Range<usize>, panels: &mut Panels) {
        const RUN: usize = 8;
        let panels = panels.resized(depth.len(), columns.len()).chunks_mut(depth.len() * PANEL);
        for (columns, panel) in self.columns[columns].chunks(PANEL).zip(panels) {
            let (runs, rest) = columns.as_chunks::<RUN>();
            let is_whole: [bool; PANEL / RUN] = std::array::from_fn(|index| {
                runs.get(index).is_some_and(|run| run.windows(2).all(|pair| pair[0] + 1 == pair[1]))
            });
            for (&row, out) in self.rows[depth.clone()].iter().zip(panel.as_chunks_mut::<PANEL>().0) {
                let data = &self.data[row..];
                for ((run, is_whole), out) in runs.iter().zip(is_whole).zip(out.as_chunks_mut::<RUN>().0) {
                    if is_whole {
                        out.copy_from_slice(&data[run[0]..][..RUN])
                    } else {
                        *out = run.map(|column| data[column])
                    }
                }
                out[runs.len() * RUN..].iter_mut().zip(rest).for_each(|(out, &column)| *out = data[column]);
            }
        }
    }
}

/// A weight `[out, in, taps]` as the matrix `[in, out * taps]`.
struct ByInput<'a> {
    weight: Stored<'a>,
    conv: &'a Conv,
}

impl Left for ByInput<'_> {
    fn depth(&self) -> usize {
        self.conv.outputs * self.grain()
    }

    fn grain(&self) -> usize {
        area(self.conv.kernel)
    }

    fn block<'a>(&'a self, rows: Range<usize>, depth: Range<usize>, scratch: &'a mut Panels) -> Matrix<'a> {
        let (taps, width, mut wide) = (self.grain(), depth.len(), Panels::default());
        let scratch = scratch.flat(rows.len() * width);
        for (index, output) in (depth.start / taps..depth.end / taps).enumerate() {
            let start = (output * self.conv.inputs + rows.start) * taps;
            let later = start + ROWS_AHEAD * self.conv.inputs * taps;
            self.weight.prefetch(later..later + rows.len() * taps);
            let own = self.weight.get(start..start + rows.len() * taps, &mut wide);
            match taps {
                1 => scratch[index * rows.len()..][..rows.len()].copy_from_slice(own),
                9 => own
                    .as_chunks::<9>()
                    .0
                    .iter()
                    .zip(scratch.chunks_mut(width))
                    .for_each(|(taps, row)| row[9 * index..][..9].copy_from_slice(taps)),
                _ => own
                    .chunks(taps)
                    .zip(scratch.chunks_mut(width))
                    .for_each(|(own, row)| row[taps * index..][..taps].copy_from_slice(own)),
            }
        }
        if taps == 1 { Matrix::new(scratch, rows.len()).transposed() } else { Matrix::new(scratch, width) }
    }
}
