"""Writes what diffusers and transformers make of the tiny pipelines, for `cargo test` to compare with."""

import json
from pathlib import Path

import original
import tiny
import torch
from safetensors.torch import load_file, save_file

FOLDER = Path("fixtures/pipelines")
TEXTS = ["", "The  CAT\tin\na hat ", "wow!! it's 42", "café", "cafe\u0301", "猫 🐱", "a<|endoftext|>b", "hat " * 30]


def main() -> None:
    for name in tiny.FAMILIES:
        tiny.write_pipeline(FOLDER / name, name)
        pipeline = tiny.load(FOLDER / name)
        original.write(pipeline, FOLDER / f"{name}.safetensors")
        pictures = {sampler: tiny.draw(pipeline, sampler) for sampler in ["ddim", "euler"]}
        save_file(pictures | {"latents": tiny.latents()}, FOLDER / f"{name}.expected.safetensors")
    pipeline = tiny.load(FOLDER / "sdxl")
    ids = {
        name: {text: getattr(pipeline, name)(text, padding="max_length", truncation=True).input_ids for text in TEXTS}
        for name in ["tokenizer", "tokenizer_2"]
    }
    (FOLDER / "token-ids.json").write_text(json.dumps(ids) + "\n")
    (FOLDER / "sd/tokenizer/tokenizer.json").replace(FOLDER / "tokenizer.json")
    for other in FOLDER.glob("sdxl*/*/tokenizer.json"):
        other.unlink()
    torch.save(load_file(FOLDER / "sd/text_encoder/model.safetensors"), FOLDER / "pytorch_model.bin")
    save_file({"<new>": torch.randn(2, 8)}, FOLDER / "learned_embeds.safetensors")


if __name__ == "__main__":
    main()
