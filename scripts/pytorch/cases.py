"""Writes the parity cases and the manifests of SDXL's refiner and of the text encoder of Stable Diffusion 2.1."""

import json
from pathlib import Path
from typing import Any

import case
import diffusers
import torch
import transformers

FOLDER = Path("fixtures")
DOWN, UP = "CrossAttnDownBlock2D", "CrossAttnUpBlock2D"
REFINER = {
    "down_block_types": ["DownBlock2D", DOWN, DOWN, "DownBlock2D"],
    "up_block_types": ["UpBlock2D", UP, UP, "UpBlock2D"],
    "block_out_channels": [384, 768, 1536, 1536], "attention_head_dim": [6, 12, 24, 24], "sample_size": 128,
    "transformer_layers_per_block": 4, "cross_attention_dim": 1280, "use_linear_projection": True,
    "addition_embed_type": "text_time", "addition_time_embed_dim": 256, "projection_class_embeddings_input_dim": 2560,
}  # fmt: skip
TINY_REFINER = REFINER | {
    "block_out_channels": [8, 12, 16, 16], "attention_head_dim": [2, 3, 4, 4], "sample_size": 16, "layers_per_block": 1,
    "transformer_layers_per_block": 2, "cross_attention_dim": 12, "norm_num_groups": 4, "addition_time_embed_dim": 4,
    "projection_class_embeddings_input_dim": 30,
}  # fmt: skip
VIT_H = {
    "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 23, "num_attention_heads": 16,
    "hidden_act": "gelu", "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1,
}  # fmt: skip
# As OpenCLIP's tokenizers do, the shorter prompt is padded with 0.
IDS = torch.tensor([[98, 7, 21, 4, 60, 33, 5, 81, 99], [98, 15, 2, 44, 99, 0, 0, 0, 0]])


def tiny_encoder(kind: Any, width: int, heads: int) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": heads, "num_hidden_layers": 3}
    return kind(
        transformers.CLIPTextConfig(**VIT_H | sizes, vocab_size=100, max_position_embeddings=9, projection_dim=10)
    )


def saved(model: Any, folder: Path) -> Any:
    """Moves the norms and biases off their trivial start, saves the model, and returns it in f64."""
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.double()


def denoiser_inputs() -> case.Tensors:
    return {
        "sample": torch.randn(2, 4, 10, 13),
        "target": torch.randn(2, 4, 10, 13),
        "timestep": torch.tensor([3, 187]),
    }


def refiner(folder: Path) -> None:
    encoder = saved(tiny_encoder(transformers.CLIPTextModelWithProjection, 12, 3), folder / "text_encoder_2")
    unet = saved(diffusers.UNet2DConditionModel(**TINY_REFINER), folder / "unet")
    time_ids = torch.tensor([[1024, 768, 0, 16, 6.0], [512, 640, 32, 0, 2.5]])
    inputs = denoiser_inputs() | {"input_ids_2": IDS, "time_ids": time_ids}
    encoded = encoder(IDS, output_hidden_states=True)
    states, added = encoded.hidden_states[-2], {"text_embeds": encoded.text_embeds, "time_ids": time_ids}
    output = unet(inputs["sample"].double(), inputs["timestep"], states, added_cond_kwargs=added).sample
    models = {"text_encoder_2": encoder, "unet": unet}
    expected = case.step(models, output, inputs["target"])
    expected |= {"output.encoder_hidden_states": states, "output.text_embeds": encoded.text_embeds}
    case.write(folder, "sdxl-refiner", {name: name for name in models}, inputs, expected)


def sd21_text(folder: Path) -> None:
    encoder = saved(tiny_encoder(transformers.CLIPTextModel, 10, 2), folder / "text_encoder")
    unet = diffusers.UNet2DConditionModel.from_pretrained(FOLDER / "sd21/unet").double()
    inputs = denoiser_inputs() | {"input_ids": IDS}
    states = encoder(IDS).last_hidden_state
    output = unet(inputs["sample"].double(), inputs["timestep"], states).sample
    expected = case.step({"text_encoder": encoder, "unet": unet}, output, inputs["target"])
    components = {"text_encoder": "text_encoder", "unet": "../sd21/unet"}
    case.write(folder, "sd21", components, inputs, expected | {"output.encoder_hidden_states": states})


def manifest(name: str, component: str, model: Any, config: dict[str, Any]) -> None:
    rows = ["name\tshape\tkind"]
    for own, weight in model.named_parameters():
        rows.append(f"{case.published_name(component, own)}\t{','.join(map(str, weight.shape))}\tparameter")
    (FOLDER / f"manifests/{name}.tsv").write_text("\n".join(rows) + "\n")
    (FOLDER / f"manifests/{name}.config.json").write_text(json.dumps(config, indent=1) + "\n")


def main() -> None:
    torch.manual_seed(0)
    refiner(FOLDER / "sdxl-refiner")
    sd21_text(FOLDER / "sd21-text")
    with torch.device("meta"):
        unet = diffusers.UNet2DConditionModel(**REFINER)
        encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig(**VIT_H))
    manifest("sdxl-refiner-unet", "unet", unet, json.loads(unet.to_json_string()))
    manifest(
        "clip-h-text", "text_encoder", encoder, encoder.config.to_diff_dict() | {"architectures": ["CLIPTextModel"]}
    )


if __name__ == "__main__":
    main()
