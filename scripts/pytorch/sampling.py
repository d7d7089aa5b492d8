"""Draws one picture of 512×512 in gradzoo and in diffusers, in turn, and prints the ratios of their times.

The model is Stable Diffusion 1.5 with random weights, in f32. Each side takes 20 guided steps of DDIM and decodes, from
the same noise, so the pictures are compared too. gradzoo's time is that of the whole command, loading included.
diffusers' is that of the pipeline's call alone.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import diffusers
import torch
import transformers
from safetensors.torch import load_file, save_file

PROMPT, GUIDANCE = "the cat in the hat", 7.5
TINY = "fixtures/pipelines/sd"


def manifest(name: str) -> dict[str, object]:
    return dict(json.loads(Path(f"fixtures/manifests/{name}.config.json").read_text()))


def random_pipeline() -> diffusers.StableDiffusionPipeline:
    vae = diffusers.AutoencoderKL(
        block_out_channels=(128, 256, 512, 512), layers_per_block=2, sample_size=512,
        down_block_types=("DownEncoderBlock2D",) * 4, up_block_types=("UpDecoderBlock2D",) * 4,
    )  # fmt: skip
    return diffusers.StableDiffusionPipeline(
        vae=vae.eval(),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**manifest("clip-l-text"))).float().eval(),
        tokenizer=transformers.CLIPTokenizer.from_pretrained(f"{TINY}/tokenizer", model_max_length=77),
        unet=diffusers.UNet2DConditionModel.from_config(manifest("sd15-unet")).eval(),
        scheduler=diffusers.DDIMScheduler.from_pretrained(f"{TINY}/scheduler"),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def ours(root: Path, steps: int) -> tuple[float, torch.Tensor]:
    command = [
        "target/debug/gradzoo", "sample", "--model", root / "model", "--prompt", PROMPT, "--steps", steps,
        "--guidance_scale", GUIDANCE, "--latents", root / "latents.safetensors",
        "--output", root / "picture.safetensors",
    ]  # fmt: skip
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start, load_file(root / "picture.safetensors")["pixels"][0]


def theirs(
    pipeline: diffusers.StableDiffusionPipeline, latents: torch.Tensor, steps: int
) -> tuple[float, torch.Tensor]:
    start = time.perf_counter()
    drawn = pipeline(PROMPT, latents=latents, num_inference_steps=steps, guidance_scale=GUIDANCE, output_type="np")
    return time.perf_counter() - start, torch.from_numpy(drawn.images[0])


def keep_faster_layout(pipeline: diffusers.StableDiffusionPipeline, latents: torch.Tensor) -> str:
    """Tries one step in each layout of the weights, which also warms the pipeline up."""
    layouts = {"eager": torch.contiguous_format, "channels-last": torch.channels_last}

    def lay_out(name: str) -> None:
        for model in [pipeline.unet, pipeline.vae]:
            model.to(memory_format=layouts[name])

    times = {}
    for name in layouts:
        lay_out(name)
        times[name] = theirs(pipeline, latents, steps=1)[0]
    faster = min(times, key=lambda name: times[name])
    lay_out(faster)
    return faster


def main(root: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()

    torch.manual_seed(0)
    pipeline, latents = random_pipeline(), torch.randn(1, 4, 64, 64)
    pipeline.set_progress_bar_config(disable=True)
    pipeline.save_pretrained(root / "model")
    save_file({"latents": latents}, root / "latents.safetensors")
    layout = keep_faster_layout(pipeline, latents)

    ratios = []
    for _ in range(options.pairs):
        own_time, own = ours(root, options.steps)
        other_time, other = theirs(pipeline, latents, options.steps)
        ratios.append(own_time / other_time)
        worst = (own - other).abs().max().item()
        print(f"{own_time:.1f} s against {other_time:.1f} s; the worst pixel differs by {worst:.1e}", flush=True)
        assert worst < 0.5 / 255, "the two pictures differ"
    print(f"against {layout}: {statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
