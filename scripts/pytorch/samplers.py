"""Writes the trajectories of diffusers' schedulers, each on given outputs of a model and given noise."""

import inspect
import json
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors.torch import save_file

SHAPE = (1, 2, 2, 3)
BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
VELOCITY = {"prediction_type": "v_prediction"}
LEADING = {"timestep_spacing": "leading", "steps_offset": 1}
TRAILING = {"timestep_spacing": "trailing"}
LINSPACE = {"timestep_spacing": "linspace"}
KARRAS = {"use_karras_sigmas": True}
SIGMA_MIN = {"final_sigmas_type": "sigma_min"}
ZERO_SNR = VELOCITY | TRAILING | {"rescale_betas_zero_snr": True}
PLMS = {"skip_prk_steps": True}
UNCLIPPED = {"clip_sample": False}
CONFIGS: dict[str, list[dict[str, Any]]] = {
    "DDIM": [{}, {"clip_sample_range": 2.5} | VELOCITY, UNCLIPPED | LINSPACE, UNCLIPPED | {"set_alpha_to_one": None}],
    "DDPM": [{}, UNCLIPPED | LEADING, UNCLIPPED | ZERO_SNR],
    "PNDM": [PLMS | LEADING, PLMS | VELOCITY | {"set_alpha_to_one": True}, PLMS | TRAILING, {}, VELOCITY | LINSPACE],
    "EulerDiscrete": [KARRAS, KARRAS | LEADING | VELOCITY, KARRAS | {"sigma_min": 0.1, "sigma_max": 9.0}, SIGMA_MIN],
    "EulerAncestralDiscrete": [{}, LEADING | VELOCITY, TRAILING],
    "DPMSolverMultistep": [
        {}, LEADING | VELOCITY, TRAILING, KARRAS, SIGMA_MIN, SIGMA_MIN | {"lower_order_final": False},
        SIGMA_MIN | {"euler_at_final": True}, {"solver_order": 1}, {"lambda_min_clipped": -2.0}, ZERO_SNR,
    ],
    "LCM": [{}, VELOCITY | {"original_inference_steps": 40, "timestep_scaling": 0.01}, {"clip_sample": True}],
}  # fmt: skip


def trajectory(scheduler: Any, steps: int, start: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
    """What the model gets in each call, and then the sample."""
    scheduler.set_timesteps(steps)
    latent, rows = start * scheduler.init_noise_sigma, []
    draws = "generator" in inspect.signature(scheduler.step).parameters
    options = {"generator": torch.Generator().manual_seed(1)} if draws else {}
    for timestep, output in zip(scheduler.timesteps, outputs, strict=False):
        rows.append(scheduler.scale_model_input(latent, timestep))
        latent = scheduler.step(output, timestep, latent, **options).prev_sample
    return torch.cat([*rows, latent])


def main() -> None:
    torch.manual_seed(0)
    start, outputs, generator = torch.randn(SHAPE), torch.randn(30, *SHAPE), torch.Generator().manual_seed(1)
    noise = torch.cat([torch.randn(SHAPE, generator=generator) for _ in range(30)])
    tensors = {"start": start, "outputs": outputs.squeeze(1), "noise": noise}
    runs: list[dict[str, object]] = []
    for name, configs in CONFIGS.items():
        for config in configs:
            for steps in [4, 16]:
                scheduler = getattr(diffusers, f"{name}Scheduler")(**BETAS | config)
                tensors[str(len(runs))] = trajectory(scheduler, steps, start, outputs)
                stored = {"_class_name": f"{name}Scheduler"} | BETAS | config
                runs.append({"config": stored, "steps": steps, "timesteps": scheduler.timesteps.tolist()})
    save_file(tensors, "fixtures/samplers.safetensors")
    Path("fixtures/samplers.json").write_text('{"runs": [\n' + ",\n".join(map(json.dumps, runs)) + "\n]}\n")


if __name__ == "__main__":
    main()
