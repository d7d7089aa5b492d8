//! The samplers against diffusers' trajectories, and the VAE's files.

use burn::prelude::*;
use gradzoo_models::{ModelFolder, NoiseSchedule, Sampler, Unet, Vae};
use gradzoo_ops::files::{JsonFile, TensorFile, write_json};
use rstest::rstest;
use serde_json::{Value, json};

use crate::{assert_refuses, copy_of, device, distance, edit, fingerprints, fixture};

fn schedule(config: &Value) -> NoiseSchedule {
    let file = tempfile::NamedTempFile::new().unwrap();
    write_json(file.path(), config).unwrap();
    NoiseSchedule::from_file(file.path()).unwrap()
}

#[rstest]
fn the_trajectory_is_that_of_diffusers(
    #[values("ddim", "ddim_v", "ddim_hallo", "euler", "euler_v", "euler_linspace")] name: &str,
) {
    let mut config = JsonFile::open(&fixture("schedulers.json")).unwrap().keys()["configs"][name].clone();
    config["_class_name"] = config["class"].clone();
    let file = TensorFile::open(&fixture("schedulers.safetensors")).unwrap();
    let row = |key: &str, index| {
        file.floats(key, &device()).unwrap().into_ranked::<5>().narrow(0, index, 1).squeeze_dim::<4>(0)
    };
    let inputs = format!("{name}.{}", if name.starts_with("euler") { "model_inputs" } else { "trajectory" });

    let (noise, mut timesteps) = (file.floats("initial_noise", &device()).unwrap().into_ranked(), Vec::new());
    let sample = Sampler::usual(&schedule(&config), 4).unwrap().run(noise, |input: Tensor<4>, timestep| {
        assert!(distance(&input, &row(&inputs, timesteps.len())) < 2e-6);
        timesteps.push(timestep);
        Ok::<_, ()>(row("model_outputs", timesteps.len() - 1))
    });
    assert!(distance(&sample.unwrap(), &row(&format!("{name}.trajectory"), 4)) < 2e-6);
    assert_eq!(timesteps, Vec::from_iter(file.data(&format!("{name}.timesteps")).unwrap().iter::<f32>()));
}

/// Every sampler, with each key that changes it.
#[test]
fn each_sampler_follows_its_config_as_diffusers_does() {
    let file = TensorFile::open(&fixture("samplers.safetensors")).unwrap();
    let row = |key: &str, index| file.floats(key, &device()).unwrap().into_ranked::<4>().narrow(0, index, 1);
    let (runs, mut departures) = (JsonFile::open(&fixture("samplers.json")).unwrap(), Vec::new());
    for (number, run) in runs.keys()["runs"].as_array().unwrap().iter().enumerate() {
        let sampler =
            Sampler::usual(&schedule(&run["config"]), run["steps"].as_u64().unwrap() as usize).unwrap();
        let timesteps = run["timesteps"].as_array().unwrap();
        assert_eq!(sampler.calls(), timesteps.len(), "{run}");
        let (mut calls, mut draws, mut worst) = (0, 0.., 0f64);
        let draw = || row("noise", draws.next().unwrap());
        let sample = sampler.run_with(row("start", 0), draw, |input, timestep| {
            assert!(
                (f64::from(timestep) - timesteps[calls].as_f64().unwrap()).abs() < 2e-3,
                "{timestep} in {run}"
            );
            worst = worst.max(distance(&input, &row(&number.to_string(), calls)));
            calls += 1;
            Ok::<_, ()>(row("outputs", calls - 1))
        });
        let worst = worst.max(distance(&sample.unwrap(), &row(&number.to_string(), calls)));
        if worst >= 1e-5 {
            departures.push(format!("{worst:.1e} in {} steps of {}", run["steps"], run["config"]));
        }
    }
    assert!(departures.is_empty(), "{departures:#?}");
}

#[rstest]
#[case(json!({"_class_name": "EDMEulerScheduler"}), "EDM")]
#[case(json!({"_class_name": "FlowMatchEulerDiscreteScheduler"}), "_class_name")]
#[case(json!({"_class_name": "LCMScheduler"}), "beta_start")]
#[case(json!({"use_flow_sigmas": true}), "use_flow_sigmas")]
#[case(json!({"timestep_type": "continuous", "prediction_type": "v_prediction"}), "timestep_type")]
fn a_model_that_was_noised_in_another_way_is_refused(#[case] config: Value, #[case] words: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    write_json(file.path(), &config).unwrap();
    assert!(NoiseSchedule::from_file(file.path()).unwrap_err().to_string().contains(words));
}

#[rstest]
#[case(json!({}), 0, "num_inference_steps")]
#[case(json!({"steps_offset": 1}), 1000, "num_inference_steps")]
#[case(json!({"timestep_spacing": "odd"}), 4, "timestep_spacing")]
#[case(json!({"timestep_spacing": "trailing", "rescale_betas_zero_snr": true}), 4, "prediction_type")]
#[case(json!({"_class_name": "EulerDiscreteScheduler", "use_beta_sigmas": true}), 4, "use_beta_sigmas")]
#[case(json!({"_class_name": "UniPCMultistepScheduler"}), 4, "--sampler")]
#[case(json!({"_class_name": "DPMSolverMultistepScheduler", "algorithm_type": "sde-dpmsolver++"}), 4, "algorithm_type")]
#[case(json!({"_class_name": "DPMSolverMultistepScheduler", "solver_order": 3}), 4, "solver_order")]
#[case(json!({"_class_name": "PNDMScheduler"}), 3, "num_inference_steps")]
#[case(json!({"thresholding": true}), 4, "thresholding")]
#[case(json!({"steps_offset": null}), 4, "steps_offset")]
fn a_sampler_that_cannot_be_is_refused(#[case] config: Value, #[case] steps: usize, #[case] key: &str) {
    assert!(Sampler::usual(&schedule(&config), steps).unwrap_err().to_string().contains(key));
}

#[test]
fn the_old_attention_names_give_the_same_vae() {
    let folder = ModelFolder::open(&fixture("vae")).unwrap();
    let [new, old] = [folder.clone(), folder.with_variant("legacy_names")]
        .map(|folder| Vae::load(&folder, &device()).unwrap());
    assert_eq!(fingerprints(&new), fingerprints(&old));
}

#[rstest]
#[case("shift_factor", json!(0.5))]
#[case("latents_mean", json!([0, 0, 0, 0]))]
#[case("norm_num_groups", json!(5))]
#[case("scaling_factor", json!(0))]
fn a_vae_that_computes_something_else_is_refused(#[case] key: &str, #[case] value: Value) {
    let copy = copy_of("vae");
    edit(&copy.path().join("vae/config.json"), json!({key: value}));
    assert_refuses(
        Vae::load(&ModelFolder::open(copy.path()).unwrap(), &device()).unwrap_err(),
        "config.json",
        key,
        &value,
    );
}

/// The first is Tune-A-Video's own inversion, and the second diffusers'.
#[rstest]
#[case(NoiseSchedule::epsilon(), "inverted")]
#[case(NoiseSchedule::velocity(), "inverted.velocity")]
fn inversion_is_that_of_the_original(#[case] schedule: NoiseSchedule, #[case] expected: &str) {
    let file = TensorFile::open(&fixture("videos/inversion.safetensors")).unwrap();
    let read = |name| file.floats(name, &device()).unwrap();
    let unet = Unet::load(&fixture("tune-a-video/unet"), &device()).unwrap();
    let predict =
        |latents, timestep| unet.forward_video(latents, &[timestep], read("context").into_ranked::<3>());
    let inverted =
        Sampler::ddim_inversion(&schedule, 10).unwrap().run(read("latents").into_ranked::<5>(), predict);
    let error = distance(&inverted.unwrap(), &read(expected).into_ranked());
    assert!(error < 1e-5, "{error}");
}
