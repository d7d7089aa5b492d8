"""Writes a pipeline as one file, under the names of the original code.

diffusers ships only the way back, so that is the judge: each tensor here must come back through its converters.
"""

import re
from pathlib import Path
from typing import Any

import torch
from diffusers.loaders import single_file_utils as theirs
from safetensors.torch import save_file

RESNET = {
    "norm1": "in_layers.0", "conv1": "in_layers.2", "time_emb_proj": "emb_layers.1", "norm2": "out_layers.0",
    "conv2": "out_layers.3", "conv_shortcut": "skip_connection",
}  # fmt: skip
UNET = {
    "time_embedding.linear_1": "time_embed.0", "time_embedding.linear_2": "time_embed.2",
    "add_embedding.linear_1": "label_emb.0.0", "add_embedding.linear_2": "label_emb.0.2", "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0", "conv_out": "out.2", "mid_block.resnets.0": "middle_block.0",
    "mid_block.attentions.0": "middle_block.1", "mid_block.resnets.1": "middle_block.2",
}  # fmt: skip
VAE = {
    "down_blocks": "down", "mid_block.resnets.0": "mid.block_1", "mid_block.resnets.1": "mid.block_2",
    "mid_block.attentions.0": "mid.attn_1", "resnets": "block", "downsamplers.0": "downsample",
    "upsamplers.0": "upsample", "conv_norm_out": "norm_out", "conv_shortcut": "nin_shortcut", "group_norm": "norm",
    "to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "proj_out",
}  # fmt: skip
OPEN_CLIP = {
    "text_model.": "", "embeddings.position_embedding.weight": "positional_embedding", "embeddings.": "",
    "encoder.layers": "transformer.resblocks", "final_layer_norm": "ln_final", "layer_norm": "ln_", "fc1": "c_fc",
    "fc2": "c_proj", "self_attn.q_proj.": "attn.in_proj_", "self_attn": "attn",
}  # fmt: skip


def replaced(name: str, table: dict[str, str]) -> str:
    for old, new in table.items():
        name = name.replace(old, new)
    return name


def unet_name(name: str, unet: Any) -> str:
    """The original's name for a tensor or a layer."""
    name = replaced(name, RESNET) if "resnets" in name else name
    found = re.fullmatch(r"(down|up)_blocks\.(\d+)\.(\w+)\.(\d+)(.*)", name)
    if not found:
        return replaced(name, UNET)
    way, kind, rest = found[1], found[3], found[5]
    layers = unet.config.layers_per_block
    first, last = int(found[2]) * (layers + 1), int(found[2]) * (layers + 1) + layers
    if kind == "downsamplers":
        return f"input_blocks.{last + 1}.0{rest.replace('conv', 'op')}"
    if kind == "upsamplers":
        return f"output_blocks.{last}.{1 + hasattr(unet.up_blocks[int(found[2])], 'attentions')}{rest}"
    blocks, first = ("input_blocks", first + 1) if way == "down" else ("output_blocks", first)
    return f"{blocks}.{first + int(found[4])}.{int(kind == 'attentions')}{rest}"


def write(pipeline: Any, path: Path) -> None:
    tensors = {"alphas_cumprod": torch.zeros(3), "model_ema.decay": torch.tensor(0.5)}
    for name, value in pipeline.unet.state_dict().items():
        tensors[f"model.diffusion_model.{unet_name(name, pipeline.unet)}"] = value
    last = len(pipeline.vae.config.block_out_channels) - 1
    for name, value in pipeline.vae.state_dict().items():
        name = re.sub(r"up_blocks\.(\d+)", lambda found: f"up.{last - int(found[1])}", replaced(name, VAE))
        tensors[f"first_stage_model.{name}"] = value[..., None, None] if value.ndim == 2 else value
    is_sdxl = hasattr(pipeline, "text_encoder_2")
    first = pipeline.text_encoder.state_dict() if pipeline.text_encoder else {}
    second_prefix = f"conditioner.embedders.{1 if first else 0}.model."
    for name, value in first.items():
        prefix = "conditioner.embedders.0" if is_sdxl else "cond_stage_model"
        tensors[f"{prefix}.transformer.text_model.{name.removeprefix('text_model.')}"] = value
    second = pipeline.text_encoder_2.state_dict() if is_sdxl else {}
    for name, value in second.items():
        if "q_proj" in name:
            value = torch.cat([second[name.replace("q_proj", part)] for part in ["q_proj", "k_proj", "v_proj"]])
        if name == "text_projection.weight":
            name, value = "text_projection", value.T
        if "k_proj" not in name and "v_proj" not in name:
            tensors[second_prefix + replaced(name, OPEN_CLIP)] = value

    returned = [
        (pipeline.unet, theirs.convert_ldm_unet_checkpoint(dict(tensors), pipeline.unet.config)),
        (pipeline.vae, theirs.convert_ldm_vae_checkpoint(dict(tensors), pipeline.vae.config)),
    ]
    if is_sdxl:
        encoder = pipeline.text_encoder_2
        returned.append((encoder, theirs.convert_open_clip_checkpoint(encoder, dict(tensors), second_prefix)))
    for module, weights in returned:
        for name, value in module.state_dict().items():
            assert torch.equal(weights[name], value), name
    save_file({name: value.half().contiguous() for name, value in tensors.items()}, path)
