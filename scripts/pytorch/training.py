"""Trains the same adapters with `gradzoo train` and with diffusers and PEFT, on a UNet that is 320 wide.

Both sides get the same start, pictures, noise and timesteps, and what they have learnt after 50 steps is compared.
Then each draws its own, and the sizes of the adapters after 200 steps are compared. At last TensorBoard reads our logs.
"""

import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import numpy
import peft
import prodigyopt
import tiny
import torch
from diffusers.training_utils import compute_snr
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

TOLERANCE, SIZE_TOLERANCE = 1e-3, 0.1
STEPS, LONG_STEPS, RANK, SIDE = 50, 200, 4, 16
LAYERS = ["to_k", "to_q", "to_v", "to_out.0"]
PROMPTS = {"subject": "the cat in a hat", "class": "a cat"}

Weights = dict[str, torch.Tensor]


@dataclass
class Case:
    name: str
    prior_weight: float | None = None
    snr_gamma: float | None = None
    dora: bool = False
    prodigy: bool = False
    ema: bool = False


CASES = [
    Case("LoRA"),
    Case("Prior preservation", prior_weight=0.7),
    Case("Min-SNR", snr_gamma=5.0),
    Case("DoRA", dora=True),
    Case("Prodigy", prodigy=True),
    Case("EMA", ema=True),
]


def write_inputs(root: Path) -> None:
    tiny.write_pipeline(root / "tiny", "sd")
    pipeline = tiny.load(root / "tiny")
    wide = {"block_out_channels": [320, 320], "norm_num_groups": 32, "attention_head_dim": 8}
    pipeline.unet = diffusers.UNet2DConditionModel.from_config(
        dict(pipeline.unet.config) | wide | {"_use_default_values": []}
    )
    # The VAE then adds no noise of its own.
    pipeline.vae.quant_conv.weight.data[4:] = 0
    pipeline.vae.quant_conv.bias.data[4:] = -30
    pipeline.save_pretrained(root / "model")
    for name in PROMPTS:
        (root / name).mkdir()
        Image.fromarray(torch.randint(256, (SIDE, SIDE, 3), dtype=torch.uint8).numpy()).save(root / name / "a.png")
    draws = ["cargo", "run", "--quiet", "--example", "draws", "--", root / "draws.safetensors", STEPS, SIDE // 2]
    subprocess.run(list(map(str, draws)), check=True)


def ours(root: Path, case: Case, steps: int, *options: object) -> Path:
    output = root / f"{case.name} {steps}"
    arguments = [
        "train", "--model", root / "model", "--data", root / "subject", "--prompt", PROMPTS["subject"],
        "--steps", steps, "--output", output, "--lora_format", "peft", *options,
    ]  # fmt: skip
    if case.prior_weight:
        arguments += ["--with_prior_preservation", "--prior_loss_weight", case.prior_weight, "--num_class_images", 1]
        arguments += ["--class_data_dir", root / "class", "--class_prompt", PROMPTS["class"]]
    arguments += ["--snr_gamma", case.snr_gamma] if case.snr_gamma else []
    arguments += ["--optimizer", "prodigy"] if case.prodigy else []
    arguments += ["--use_ema"] if case.ema else []
    done = subprocess.run(["target/debug/gradzoo", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return output


def theirs(root: Path, case: Case, steps: int, draws: Weights | None) -> tuple[Weights, Weights]:
    """The adapters before and after. Their start is also saved, as `start`."""
    pipeline, scheduler = tiny.load(root / "model"), diffusers.DDPMScheduler.from_pretrained(root / "model/scheduler")
    config = peft.LoraConfig(
        r=RANK, lora_alpha=RANK, init_lora_weights="gaussian", target_modules=LAYERS, use_dora=case.dora
    )
    unet = peft.get_peft_model(pipeline.unet, config).train()
    unet.save_pretrained(root / "start")
    before = {name: weight.clone() for name, weight in peft.get_peft_model_state_dict(unet).items()}
    weights = [weight for weight in unet.parameters() if weight.requires_grad]
    optimizer: Any = torch.optim.AdamW(weights, lr=1e-4)
    if case.prodigy:
        optimizer = prodigyopt.Prodigy(weights, weight_decay=0.01, use_bias_correction=True, safeguard_warmup=True)
    average = diffusers.training_utils.EMAModel(weights)

    samples = []
    with torch.no_grad():
        for name in list(PROMPTS)[: 2 if case.prior_weight else 1]:
            pixels = torch.tensor(numpy.array(Image.open(root / name / "a.png"))).permute(2, 0, 1)[None] / 127.5 - 1
            latents = pipeline.vae.encode(pixels).latent_dist.mean * pipeline.vae.config.scaling_factor
            samples.append((latents, pipeline.encode_prompt(PROMPTS[name], "cpu", 1, False)[0]))
    for step in range(steps):
        for index, (latents, context) in enumerate(samples):
            noise = draws[f"noise.{step}.{index}"] if draws else torch.randn_like(latents)
            timestep = draws[f"timestep.{step}.{index}"] if draws else torch.randint(1000, (1,))
            prediction = unet(scheduler.add_noise(latents, noise, timestep), timestep, context).sample
            loss = torch.nn.functional.mse_loss(prediction, noise) * (case.prior_weight if index else 1)
            if case.snr_gamma:
                ratio = compute_snr(scheduler, timestep)[0]
                loss = loss * ratio.clamp(max=case.snr_gamma) / ratio
            loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        average.step(weights)
    if case.ema:
        average.copy_to(weights)
    return before, peft.get_peft_model_state_dict(unet)


def result(output: Path) -> Weights:
    return load_file(output / "peft/unet/adapter_model.safetensors")


def size(weights: Weights) -> float:
    """The norm of all products B·A together."""
    products = [weights[name] @ weights[name.replace("lora_B", "lora_A")] for name in weights if "lora_B" in name]
    return float(torch.cat([product.flatten() for product in products]).norm())


def check_logs(output: Path) -> None:
    events = EventAccumulator(str(output / "logs"), size_guidance={"scalars": 0, "images": 0}).Reload()
    table = numpy.genfromtxt(output / "loss.csv", delimiter=",", names=True, dtype=numpy.float32)
    assert [event.step for event in events.Scalars("loss")] == list(range(1, LONG_STEPS + 1))
    assert [event.value for event in events.Scalars("loss")] == list(table["loss"][1:])
    assert [event.step for event in events.Images("validation/prompt-1-1")] == [100, 200]
    modules = [tag for tag in events.Tags()["scalars"] if tag.startswith("gradient_norm/")]
    whole = numpy.linalg.norm([events.Scalars(tag)[-1].value for tag in modules])
    assert abs(whole / events.Scalars("gradient_norm")[-1].value - 1) < 1e-5
    print(f"TensorBoard reads {len(events.Tags()['scalars'])} scalars and the pictures")


def compare(root: Path) -> bool:
    write_inputs(root)
    errors = []
    print("| | Error of the change of the adapters |\n|---|---|")
    for case in CASES:
        before, expected = theirs(root, case, STEPS, load_file(root / "draws.safetensors"))
        found = result(ours(root, case, STEPS, "--lora", root / "start"))
        assert found.keys() == expected.keys()
        missed, moved = (
            torch.cat([(side[name] - expected[name]).flatten() for name in found]) for side in [found, before]
        )
        errors.append(float(missed.norm() / moved.norm()))
        print(f"| {case.name} | {errors[-1]:.1e} |", flush=True)

    output = ours(root, CASES[0], LONG_STEPS, "--validation_prompt", "a cat", "--num_validation_images", 1)
    own, other = size(result(output)), size(theirs(root, CASES[0], LONG_STEPS, None)[1])
    print(f"\nFrom each side's own start, the norm of B·A is {own:.3f} here and {other:.3f} there")
    check_logs(output)
    return max(errors) <= TOLERANCE and abs(own / other - 1) <= SIZE_TOLERANCE


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not compare(Path(folder)))
