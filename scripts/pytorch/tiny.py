"""Tiny pipelines of Stable Diffusion and SDXL with random weights, made by diffusers."""

import json
import shutil
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

PROMPT = "the cat, in a hat!"
MERGES = ["t h", "th e</w>", "a t</w>", "c at</w>", "h at</w>", "i n</w>", "! !</w>"]
POSITIONS = 16
SAMPLERS = {
    "ddim": "DDIMScheduler",
    "euler": "EulerDiscreteScheduler",
    "pndm": "PNDMScheduler",
    "dpm++": "DPMSolverMultistepScheduler",
}
FAMILIES = ["sd", "sdxl", "sdxl-refiner"]

diffusers.logging.set_verbosity_error()
diffusers.utils.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def write_tokenizer(folder: Path, pad: str) -> Any:
    """Writes the files of a tokenizer that knows all bytes and a few words, and opens it."""
    letters = sorted(ByteLevel.alphabet())
    tokens = letters + [f"{letter}</w>" for letter in letters] + [merge.replace(" ", "") for merge in MERGES]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *MERGES, ""]))
    settings = {"tokenizer_class": "CLIPTokenizer", "model_max_length": POSITIONS, "pad_token": pad}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return transformers.CLIPTokenizer.from_pretrained(folder)


def write_pipeline(folder: Path, family: str) -> None:
    """Writes a diffusers folder of one of the `FAMILIES`. The weights are stored in f16."""
    torch.manual_seed(FAMILIES.index(family))
    is_sdxl = family != "sd"
    pads = {"tokenizer": "<|endoftext|>"} | ({"tokenizer_2": "!"} if is_sdxl else {})
    parts = {name: write_tokenizer(folder / name, pad) for name, pad in pads.items()}
    text = transformers.CLIPTextConfig(
        vocab_size=len(parts["tokenizer"]), max_position_embeddings=POSITIONS, hidden_size=8, intermediate_size=12,
        num_hidden_layers=2, num_attention_heads=2, projection_dim=8, bos_token_id=0, eos_token_id=2,
    )  # fmt: skip
    parts["text_encoder"] = transformers.CLIPTextModel(text)
    down, up = ["CrossAttnDownBlock2D", "DownBlock2D"], ["UpBlock2D", "CrossAttnUpBlock2D"]
    unet: dict[str, Any] = {"down_block_types": down, "up_block_types": up, "cross_attention_dim": 8}
    if is_sdxl:
        parts["text_encoder_2"] = transformers.CLIPTextModelWithProjection(type(text)(**text.to_dict()))
        unet = {
            "down_block_types": down[::-1], "up_block_types": up[::-1], "cross_attention_dim": 16,
            "use_linear_projection": True, "addition_embed_type": "text_time", "addition_time_embed_dim": 4,
            "projection_class_embeddings_input_dim": 32,
        }  # fmt: skip
    else:
        parts |= {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    kind: Any = diffusers.StableDiffusionXLPipeline if is_sdxl else diffusers.StableDiffusionPipeline
    if family == "sdxl-refiner":
        kind = diffusers.StableDiffusionXLImg2ImgPipeline
        unet |= {"cross_attention_dim": 8, "projection_class_embeddings_input_dim": 28}
        parts |= {"text_encoder": None, "tokenizer": None}
        parts |= {"requires_aesthetics_score": True, "force_zeros_for_empty_prompt": False}
        shutil.rmtree(folder / "tokenizer")
        del pads["tokenizer"]
    parts["unet"] = diffusers.UNet2DConditionModel(
        sample_size=8, block_out_channels=[8, 12], layers_per_block=1, norm_num_groups=2, attention_head_dim=2, **unet
    )
    parts["vae"] = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[4, 8], norm_num_groups=2, sample_size=16, scaling_factor=0.9,
    )  # fmt: skip
    parts["scheduler"] = diffusers.DDIMScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", clip_sample=False, set_alpha_to_one=False,
        steps_offset=1, prediction_type="v_prediction" if is_sdxl else "epsilon",
    )  # fmt: skip
    for part in parts.values():
        if isinstance(part, torch.nn.Module):
            for parameter in part.parameters():
                parameter.data += 0.1 * torch.randn_like(parameter)
            part.half()
    kind(**parts).save_pretrained(folder)
    for name, pad in pads.items():
        write_tokenizer(folder / name, pad)
    # They hold the path that they were made at.
    for config in folder.glob("**/*.json"):
        config.write_text(config.read_text().replace(str(folder), ""))


def load(folder: Path) -> Any:
    return diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.float32)


def latents() -> torch.Tensor:
    return torch.randn(1, 4, 8, 12, generator=torch.Generator().manual_seed(0))


def draw(pipeline: Any, sampler: str = "ddim", prompt: str = PROMPT) -> torch.Tensor:
    """A picture `[16, 24, 3]` from 0 to 1: four steps from `latents`, with a guidance of 3."""
    kind = getattr(diffusers, SAMPLERS[sampler])
    pipeline.scheduler = kind.from_config(dict(pipeline.scheduler.config) | {"_use_default_values": []})
    pipeline.set_progress_bar_config(disable=True)
    start: dict[str, Any] = {"height": 16, "width": 24, "latents": latents()}
    if isinstance(pipeline, diffusers.StableDiffusionXLImg2ImgPipeline):
        # It takes its latents as they are, so they get the deviation that the other pipelines give theirs.
        pipeline.scheduler.set_timesteps(4)
        start = {"image": latents(), "strength": 1.0, "latents": latents() * pipeline.scheduler.init_noise_sigma}
    result = pipeline(prompt, num_inference_steps=4, guidance_scale=3.0, output_type="pt", **start)
    return result.images[0].permute(1, 2, 0).contiguous()
