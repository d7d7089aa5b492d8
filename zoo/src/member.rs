//! A family's model, ready for its cells.

use gradzoo_conformance::{BatchRequest, Cell, CellReport, Checker};
use gradzoo_families::{AnyFamily, Family, HalloClips, Preset, PromptedClips};
use gradzoo_ops::Rng;

use crate::ZooError;
use crate::extra::Extra;
use crate::faults::{Flaw, Flaws, Setup};
use crate::memory::Footprint;
use crate::source::Source;
use crate::subject::{Loaded, Vary};

/// The frames of a clip. With fewer, sparse-causal attention would see only the first.
const FRAMES: usize = 3;

type Check = dyn Fn(&Checker, &Cell) -> Result<CellReport, ZooError> + Send + Sync;

/// What checks a family's cells, without the family's types.
pub(crate) struct Member {
    pub(crate) footprint: Footprint,
    pub(crate) check: Box<Check>,
}

impl Member {
    /// Builds or loads the model of the family with this `name`, which may have a technique after it, in the `setup` of a fault if there is one.
    pub(crate) fn new(name: &str, source: &Source, setup: Option<Setup>) -> Result<Self, ZooError> {
        let small = |check| Ok(Self { footprint: Footprint::default(), check });
        let flaws = match setup {
            None => Flaws::NONE,
            Some(Setup::Zoo { flaws, .. }) => flaws,
            Some(Setup::Toy { sound, spoil }) => {
                return small(Box::new(move |checker, cell| {
                    Ok(spoil(sound()).check(checker, cell.precision())?)
                }));
            }
            Some(Setup::Language { sound, spoil }) => {
                return small(Box::new(move |checker, cell| Ok(spoil(sound()).check(checker, cell)?)));
            }
        };
        let (name, extra) = Extra::split(name)?;
        match family_named(name)? {
            AnyFamily::Diffusion(family) => Self::of(family, source, flaws, extra, extend_clips),
            AnyFamily::Hallo(family) => Self::of(family, source, flaws, extra, spoil_clips),
        }
    }

    fn of<F: Family>(
        family: &'static F,
        source: &Source,
        flaws: Flaws,
        extra: Option<Extra>,
        vary: Vary<F>,
    ) -> Result<Self, ZooError> {
        let config = match &source.folder {
            Some(folder) => family.config(folder)?,
            None => family.preset(Preset::Tiny),
        };
        let rng = Rng::new(source.seed);
        let lazy = family.init(&config, &rng, &source.device);
        let frames = family.most_frames(&config).min(FRAMES);
        let activations = |side| family.activations(&config, side, frames);
        let size = source.size(family.denoiser(&config), frames, activations, &lazy, family.trainable())?;
        let loaded = Loaded {
            family,
            model: source.fill(lazy, |folder| family.load(folder, &rng, &source.device))?,
            latents: size.latents,
            own_adapters: source.adapters.clone(),
            random_weights: source.random_weights,
            flaws,
            extra,
            vary,
        };
        Ok(Self {
            footprint: size.footprint,
            check: Box::new(move |checker, cell| loaded.check(checker, cell)),
        })
    }
}

pub(crate) fn family_named(name: &str) -> Result<AnyFamily, ZooError> {
    let unknown =
        || ZooError::option("family", format!("one of {}", AnyFamily::names()), format!("`{name}`"));
    AnyFamily::named(name).ok_or_else(unknown)
}

fn extend_clips(
    clips: PromptedClips,
    _: Flaws,
    extra: Option<Extra>,
    request: &mut BatchRequest,
) -> PromptedClips {
    match extra {
        Some(extra) => extra.in_clips(clips, request),
        None => clips,
    }
}

fn spoil_clips(mut clips: HalloClips, flaws: Flaws, _: Option<Extra>, _: &mut BatchRequest) -> HalloClips {
    if flaws.has(Flaw::NoAudio) {
        clips.conditions = clips.conditions.without_audio();
    }
    if flaws.has(Flaw::OriginalTiling) {
        clips.conditions = clips.conditions.with_original_tiling();
    }
    clips
}
