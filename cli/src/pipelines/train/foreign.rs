//! The options of diffusers' scripts and of `accelerate launch` that have no counterpart here.

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

/// These change how PyTorch computes or where a service keeps things, and not what is learnt.
const IDLE_FLAGS: [&str; 10] = [
    "allow_tf32",
    "debug_loss",
    "enable_npu_flash_attention",
    "enable_xformers_memory_efficient_attention",
    "foreach_ema",
    "multi_gpu",
    "offload_ema",
    "pre_compute_text_embeddings",
    "set_grads_to_none",
    "skip_save_text_encoder",
];
/// The same, with a value.
const IDLE_OPTIONS: [&str; 9] = [
    "cache_dir",
    "dataloader_num_workers",
    "hub_model_id",
    "hub_token",
    "image_column",
    "local_rank",
    "prior_generation_precision",
    "sample_batch_size",
    "tracker_project_name",
];

/// How the names of unsupported options begin, and why each is that.
const UNSUPPORTED: [(&str, &str); 12] = [
    ("push_to_hub", "nothing is uploaded"),
    ("config_file", "accelerate's settings are not read; see --device and --mixed_precision"),
    ("dataset_config_name", "data sets are local folders"),
    ("no_safe_serialization", "results are safetensors"),
    ("non_ema_revision", "choose the weights with --revision or --variant"),
    ("do_edm_style_training", "only DDPM's noising is supported"),
    ("dream_", "there is no DREAM"),
    ("timestep_bias_", "timesteps are drawn evenly"),
    ("class_labels_conditioning", "it is for DeepFloyd IF"),
    ("text_encoder_use_attention_mask", "it is for DeepFloyd IF"),
    ("tokenizer_max_length", "it is for DeepFloyd IF"),
    ("validation_images", "it is for DeepFloyd IF"),
];

/// The names of the idle options that were given.
pub(super) struct Idle(pub(super) Vec<&'static str>);

impl Args for Idle {
    fn augment_args(command: Command) -> Command {
        let hidden = |name: &'static str| Arg::new(name).long(name).hide(true);
        command
            .args(IDLE_FLAGS.map(|name| hidden(name).action(ArgAction::SetTrue)))
            .args(IDLE_OPTIONS.map(|name| hidden(name).allow_negative_numbers(true)))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Idle {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let flags = IDLE_FLAGS.into_iter().filter(|name| matches.get_flag(name));
        Ok(Self(flags.chain(IDLE_OPTIONS.into_iter().filter(|name| matches.contains_id(name))).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

/// One message for all the `arguments` that `train` lacks. A lone slip gets none, since clap can suggest what was meant.
pub(crate) fn unsupported(train: &Command, arguments: &[String]) -> Option<String> {
    let is_known = |name: &str| {
        let mut names = train
            .get_arguments()
            .flat_map(|own| own.get_long().into_iter().chain(own.get_all_aliases().unwrap_or_default()));
        names.any(|own| own == name)
    };
    let (mut found, mut has_reason) = (Vec::new(), false);
    for name in arguments.iter().filter_map(|argument| argument.strip_prefix("--")?.split('=').next()) {
        if is_known(name) {
            continue;
        }
        let reason = UNSUPPORTED.iter().find(|(start, _)| name.replace('-', "_").starts_with(start));
        has_reason |= reason.is_some();
        found.push(format!("--{name} ({})", reason.map_or("it is unknown", |(_, reason)| reason)));
    }
    (has_reason || found.len() > 1).then(|| format!("these options are not supported: {}", found.join(", ")))
}
