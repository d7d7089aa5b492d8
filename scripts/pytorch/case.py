"""Writes a parity case: a model's inputs, and what PyTorch computes for them in f64."""

import json
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors.torch import save_file

Tensors = dict[str, torch.Tensor]


def published_name(component: str, name: str) -> str:
    """transformers 5 leaves `text_model.` out of a plain encoder's names."""
    is_bare = component.startswith("text_encoder") and not name.startswith(("text_model.", "text_projection."))
    return f"text_model.{name}" if is_bare else name


def write(folder: Path, family: str, components: dict[str, str], inputs: Tensors, expected: Tensors) -> None:
    versions = {library.__name__: library.__version__ for library in [torch, diffusers, transformers]}
    facts = {"family": family, "components": components, "no_grad": [], "versions": versions}
    (folder / "case.json").write_text(json.dumps(facts, indent=1) + "\n")
    save_file(inputs, folder / "inputs.safetensors")
    rounded = {name: value.detach().float().contiguous() for name, value in expected.items()}
    save_file(rounded, folder / "expected.safetensors")


def step(models: dict[str, Any], output: torch.Tensor, target: torch.Tensor) -> Tensors:
    """The output, the loss and every gradient."""
    loss = (output - target).square().mean()
    loss.backward()
    expected = {"output": output, "loss": loss.reshape(1)}
    for component, model in models.items():
        for name, weight in model.named_parameters():
            # A key bias adds the same to every score of a softmax, so its gradient is only rounding.
            is_zero = name.endswith("k_proj.bias")
            expected[f"grad.{component}.{published_name(component, name)}"] = weight.grad * (not is_zero)
    return expected
