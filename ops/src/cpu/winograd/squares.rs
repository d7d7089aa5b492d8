//! Where the squares of one panel lie in the images.

use std::ops::Range;

/// Elements that follow each other both in a plane of an image and in a line that runs along a panel's squares.
pub(super) struct Piece {
    pub(super) image: usize,
    pub(super) in_plane: usize,
    /// Which row of the squares, or of their patches.
    pub(super) line: usize,
    pub(super) in_line: Range<usize>,
}

/// The squares of one panel.
pub(super) struct Squares {
    pub(super) count: usize,
    /// The first columns of their patches, as many as a square has, and likewise the last. Padding is left out.
    pub(super) patches: [Vec<Piece>; 2],
    /// Their pixels in the output.
    pub(super) pixels: Vec<Piece>,
}

/// Squares that lie side by side.
struct Run {
    image: usize,
    /// The first pixel.
    corner: [usize; 2],
    /// Its columns in a line.
    in_line: Range<usize>,
}

impl Squares {
    /// Those with these `numbers`. They have this `side`, and are counted row by row through all images.
    pub(super) fn new(
        numbers: Range<usize>,
        side: usize,
        [input_size, output_size]: [[usize; 2]; 2],
        padding: [usize; 2],
    ) -> Self {
        let [down, across] = output_size.map(|size| size.div_ceil(side));
        let (mut runs, mut number) = (Vec::new(), numbers.start);
        while number < numbers.end {
            let (row, column) = (number / across, number % across);
            let end = numbers.end.min((row + 1) * across);
            runs.push(Run {
                image: row / down,
                corner: [side * (row % down), side * column],
                in_line: side * (number - numbers.start)..side * (end - numbers.start),
            });
            number = end;
        }
        let [top, left] = padding.map(|before| -(before as isize));
        Self {
            count: numbers.len(),
            patches: [left, left + 2].map(|left| pieces(&runs, side + 2, [top, left], input_size)),
            pixels: pieces(&runs, side, [0, 0], output_size),
        }
    }
}

/// What lies inside a plane of this size, of some `lines` that begin at a `shift` from each run's corner.
fn pieces(runs: &[Run], lines: usize, shift: [isize; 2], [height, width]: [usize; 2]) -> Vec<Piece> {
    let mut pieces = Vec::new();
    for run in runs {
        let left = run.corner[1] as isize + shift[1];
        let columns = left.max(0)..(left + run.in_line.len() as isize).min(width as isize);
        let start = run.in_line.start + (columns.start - left) as usize;
        for line in 0..lines {
            let row = (run.corner[0] + line).checked_add_signed(shift[0]);
            if let Some(row) = row.filter(|&row| row < height && !columns.is_empty()) {
                let in_plane = row * width + columns.start as usize;
                pieces.push(Piece {
                    image: run.image,
                    in_plane,
                    line,
                    in_line: start..start + columns.len(),
                });
            }
        }
    }
    pieces
}
