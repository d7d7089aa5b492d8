//! Aspect-ratio buckets: the sizes that pictures of different shapes are trained at.

use crate::error::{refuse, within};
use crate::{PipelineError, Size};

/// The widths and heights of diffusers' shapes. Each is also taken on its side.
const RATIOS: [(f64, f64); 6] = [(1.0, 1.0), (4.0, 5.0), (2.0, 3.0), (3.0, 4.0), (9.0, 16.0), (1.0, 2.0)];
const USUAL_STEP: usize = 64;

/// The sizes that there are.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Buckets {
    /// diffusers' eleven shapes from 1:2 to 2:1, with the area of the resolution. A smaller picture keeps its own area.
    Ratios,
    /// Just these.
    Sizes(Vec<Size>),
    /// kohya's: for each width on a grid, the greatest height that keeps within the area of the resolution.
    Grid {
        /// The shortest side. The default is half of the resolution.
        least: Option<usize>,
        /// The longest. The default is twice the resolution.
        most: Option<usize>,
        /// The grid's spacing. The default is 64, or for a resolution below 512 an eighth of it.
        step: Option<usize>,
    },
}

/// Gives each picture its size.
pub(super) enum Sizer {
    /// Sides are multiples of `step`.
    Ratios { area: usize, step: usize },
    /// The one whose ratio is nearest, as kohya takes it.
    ByRatio(Vec<Size>),
    /// The one that is nearest as diffusers takes it, which also favours the small ones.
    ByCrossProduct(Vec<Size>),
}

impl Sizer {
    /// A side of any size must be a multiple of the VAE's `reduction`.
    pub(super) fn new(
        buckets: Option<&Buckets>,
        resolution: Size,
        reduction: usize,
    ) -> Result<Self, PipelineError> {
        let area = resolution.width * resolution.height;
        match buckets {
            None => Ok(Self::ByRatio(vec![resolution])),
            Some(Buckets::Ratios) => Ok(Self::Ratios { area, step: 2 * reduction }),
            Some(Buckets::Sizes(sizes)) => {
                let is_fit =
                    |side: usize| (reduction..=Size::MOST).contains(&side) && side.is_multiple_of(reduction);
                let expected = format!("sides that are multiples of {reduction}, up to {}", Size::MOST);
                match sizes.iter().find(|size| !(is_fit(size.width) && is_fit(size.height))) {
                    Some(unfit) => refuse("aspect_ratio_buckets", expected, unfit),
                    None if sizes.is_empty() => refuse("aspect_ratio_buckets", expected, "none"),
                    None => Ok(Self::ByCrossProduct(sizes.clone())),
                }
            }
            Some(&Buckets::Grid { least, most, step }) => {
                let side = area.isqrt();
                let step = step.unwrap_or((side / 8).clamp(1, USUAL_STEP).next_multiple_of(reduction));
                within("bucket_reso_steps", step, reduction..=side)?;
                if !step.is_multiple_of(reduction) {
                    return refuse("bucket_reso_steps", format!("a multiple of {reduction}"), step);
                }
                let (least, most) = (least.unwrap_or(side / 2), most.unwrap_or(Size::MOST.min(2 * side)));
                within("min_bucket_reso", least, 1..=side)?;
                within("max_bucket_reso", most, side..=Size::MOST)?;
                Ok(Self::ByRatio(grid(area, step.max(least / step * step), most / step * step, step)))
            }
        }
    }

    pub(super) fn size_for(&self, picture: Size) -> Size {
        let ratio = |size: Size| size.width as f64 / size.height as f64;
        let by_cross_product =
            |size: Size| (picture.height * size.width).abs_diff(picture.width * size.height) as f64;
        match self {
            Self::ByRatio(sizes) => nearest(sizes, |size| (ratio(size) - ratio(picture)).abs()),
            Self::ByCrossProduct(sizes) => nearest(sizes, by_cross_product),
            &Self::Ratios { area, step } => {
                let side = (area.min(picture.width * picture.height) as f64).sqrt().round();
                let on_grid = |length: f64| step * ((length / step as f64).round_ties_even() as usize).max(1);
                let mut sizes = Vec::new();
                for (width, height) in RATIOS {
                    let stretch = (height / width).sqrt();
                    let (short, long) = (on_grid(side / stretch), on_grid(side * stretch));
                    sizes.extend([Size::new(short, long), Size::new(long, short)]);
                }
                nearest(&sizes, by_cross_product)
            }
        }
    }
}

/// Of equally near `sizes`, the largest.
fn nearest(sizes: &[Size], distance: impl Fn(Size) -> f64) -> Size {
    let area = |size: &Size| size.width * size.height;
    let nearest =
        sizes.iter().min_by(|a, b| distance(**a).total_cmp(&distance(**b)).then(area(b).cmp(&area(a))));
    *nearest.expect("there is at least one size")
}

fn grid(area: usize, least: usize, most: usize, step: usize) -> Vec<Size> {
    let mut sizes = vec![Size::square(area.isqrt() / step * step)];
    for width in (least..=most).step_by(step) {
        let height = most.min(area / width / step * step);
        if height >= least {
            sizes.extend([Size::new(width, height), Size::new(height, width)]);
        }
    }
    sizes
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    const KOHYA: Buckets = Buckets::Grid { least: None, most: None, step: None };

    #[rstest]
    #[case(KOHYA, "3000x2000", "640x384")]
    #[case(KOHYA, "100x100", "512x512")]
    #[case(KOHYA, "10x900", "256x1024")]
    #[case(Buckets::Ratios, "3000x2000", "624x416")]
    #[case(Buckets::Ratios, "1080x1920", "384x688")]
    #[case(Buckets::Ratios, "300x200", "304x208")]
    #[case(Buckets::Ratios, "1x1", "16x16")]
    #[case(Buckets::Sizes(vec![Size::square(512), Size::new(384, 640)]), "600x900", "384x640")]
    fn a_picture_gets_the_size_that_is_most_like_it(
        #[case] buckets: Buckets,
        #[case] picture: Size,
        #[case] size: Size,
    ) {
        assert_eq!(Sizer::new(Some(&buckets), Size::square(512), 8).unwrap().size_for(picture), size);
    }
}
