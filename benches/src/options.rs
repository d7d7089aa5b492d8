//! The options of a benchmark.

use gradzoo_ops::Precision;

/// What to time. Each setter is an option of `gradzoo bench`.
#[derive(Clone, Debug, clap::Args)]
pub struct StepBenchmark {
    /// One of the families that `gradzoo list` shows
    #[arg(long, value_name = "NAME", default_value = "sd15")]
    pub(crate) family: String,
    /// Take the tiny preset and not the real one
    #[arg(long = "tiny")]
    pub(crate) is_tiny: bool,
    /// The side of the latent
    #[arg(long, value_name = "N", default_value_t = 64)]
    pub(crate) latent: usize,
    /// The frames of a video model's clip
    #[arg(long, value_name = "N", default_value_t = 4)]
    pub(crate) frames: usize,
    /// unet for rank-4 adapters on the attention projections, or off for the family's own trainable set
    #[arg(long, value_name = "L", default_value = "unet")]
    pub(crate) lora: String,
    /// off, ops or block
    #[arg(long = "ckpt", value_name = "C", default_value = "off")]
    pub(crate) checkpointing: String,
    /// f32, or bf16 or f16 for mixed precision
    #[arg(long, value_name = "P", default_value = "f32")]
    pub(crate) precision: Precision,
    /// How many steps are timed, after two that are not
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub(crate) steps: usize,
}

impl StepBenchmark {
    /// Three steps of the family's real preset at a 64×64 latent, with adapters, in f32 and without checkpointing.
    pub fn new(family: &str) -> Self {
        Self {
            family: family.to_owned(),
            is_tiny: false,
            latent: 64,
            frames: 4,
            lora: "unet".to_owned(),
            checkpointing: "off".to_owned(),
            precision: Precision::F32,
            steps: 3,
        }
    }

    /// Takes the tiny preset.
    pub fn tiny(self) -> Self {
        Self { is_tiny: true, ..self }
    }

    /// Sets the side of the latent.
    pub fn latent(self, latent: usize) -> Self {
        Self { latent, ..self }
    }

    /// Sets the frames of a video model's clip. The default is 4.
    pub fn frames(self, frames: usize) -> Self {
        Self { frames, ..self }
    }

    /// `unet` trains rank-4 adapters on the attention projections, and `off` the family's own trainable set.
    pub fn lora(self, lora: &str) -> Self {
        Self { lora: lora.to_owned(), ..self }
    }

    /// `off`, `ops` or `block`.
    pub fn checkpointing(self, checkpointing: &str) -> Self {
        Self { checkpointing: checkpointing.to_owned(), ..self }
    }

    /// Sets the [mixed precision](gradzoo_training::StepConfig::precision).
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Sets how many steps are timed, after two that are not. Skipped ones do not count.
    pub fn steps(self, steps: usize) -> Self {
        Self { steps, ..self }
    }
}
