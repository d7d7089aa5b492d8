"""Shows that diffusers and PEFT load what gradzoo saves, and the other way round, on tiny pipelines.

Each row compares a picture that each side draws from the same latents, before it is rounded to bytes.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
import numpy
import original
import peft
import tiny
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

TOLERANCE = 1e-4
GRADZOO = "target/debug/gradzoo"
UNET_LAYERS = ["to_q", "to_k", "to_v", "to_out.0", "proj_in", "ff.net.2", "conv1", "conv", "time_emb_proj"]
TEXT_LAYERS = ["q_proj", "out_proj", "fc1"]

Row = tuple[str, torch.Tensor, torch.Tensor]


class Exchange:
    def __init__(self, root: Path, is_sdxl: bool) -> None:
        self.root, self.model, self.is_sdxl = root, root / "model", is_sdxl
        self.components = ["unet", "text_encoder", "text_encoder_2"][: 2 + is_sdxl]
        tiny.write_pipeline(self.model, "sdxl" if is_sdxl else "sd")
        save_file({"latents": tiny.latents()}, root / "latents.safetensors")
        (root / "data").mkdir()
        Image.effect_mandelbrot((20, 16), (-2, -1, 1, 1), 20).save(root / "data/a.png")

    def run(self, *arguments: object) -> None:
        done = subprocess.run([GRADZOO, *map(str, arguments)], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)

    def ours(self, *options: object, model: Path | None = None, prompt: str = tiny.PROMPT) -> torch.Tensor:
        path = self.root / "picture.safetensors"
        self.run(
            "sample", "--model", model or self.model, "--prompt", prompt, "--steps", 4, "--guidance_scale", 3,
            "--latents", self.root / "latents.safetensors", "--output", path, *options,
        )  # fmt: skip
        return load_file(path)["pixels"][0]

    def train(self, name: str, *options: object) -> Path:
        self.run(
            "train", "--model", self.model, "--data", self.root / "data", "--prompt", "a <new> cat", "--steps", 5,
            "--learning_rate", 0.02, "--text_encoder_lr", 0.02, "--output", self.root / name, *options,
        )  # fmt: skip
        return self.root / name

    def with_adapters(self, path: Path) -> Any:
        pipeline = tiny.load(self.model)
        if path.is_file():
            pipeline.load_lora_weights(path.parent, weight_name=path.name)
        for name in self.components if path.is_dir() else []:
            merged = peft.PeftModel.from_pretrained(getattr(pipeline, name), path / name).merge_and_unload()
            setattr(pipeline, name, merged)
        return pipeline

    def write_theirs(self) -> torch.Tensor:
        """Saves adapters whose rank and alpha differ by layer in each dialect, and returns their picture."""
        pipeline, folder, arguments, kohya = tiny.load(self.model), self.root / "theirs", {}, {}
        for name, short in zip(self.components, ["unet", "te1" if self.is_sdxl else "te", "te2"], strict=False):
            layers = UNET_LAYERS if name == "unet" else TEXT_LAYERS
            config = peft.LoraConfig(
                r=3, lora_alpha=2, target_modules=layers, init_lora_weights=False,
                rank_pattern={layers[0]: 2}, alpha_pattern={layers[1]: 1},
            )  # fmt: skip
            wrapped = peft.get_peft_model(getattr(pipeline, name), config)
            wrapped.save_pretrained(folder / "peft" / name)
            weights = peft.get_peft_model_state_dict(wrapped)
            arguments[f"{name}_lora_layers"] = {key.removeprefix("base_model.model."): weights[key] for key in weights}
            arguments[f"{name}_lora_adapter_metadata"] = config.to_dict()
            for path, layer in wrapped.base_model.model.named_modules():
                if isinstance(layer, peft.tuners.lora.LoraLayer):
                    if name != "unet":
                        path = f"text_model.{path.removeprefix('text_model.')}"
                    elif self.is_sdxl:
                        path = original.unet_name(path, pipeline.unet)
                    stem = f"lora_{short}_{path.replace('.', '_')}"
                    kohya[f"{stem}.lora_down.weight"] = layer.lora_A["default"].weight.data
                    kohya[f"{stem}.lora_up.weight"] = layer.lora_B["default"].weight.data
                    kohya[f"{stem}.alpha"] = torch.tensor(float(layer.lora_alpha["default"]))
        type(pipeline).save_lora_weights(folder, **arguments)
        save_file(kohya, folder / "lora_kohya.safetensors")
        return tiny.draw(pipeline)

    def rows(self) -> Iterator[Row]:
        for sampler in tiny.SAMPLERS:
            yield f"`sample` with {sampler}", self.ours("--sampler", sampler), tiny.draw(tiny.load(self.model), sampler)

        files = {"diffusers": "pytorch_lora_weights.safetensors", "kohya": "lora_kohya.safetensors", "PEFT": "peft"}
        formats = ["--lora_format", "diffusers,kohya,peft"]
        layers = ["--lora_layers", ",".join(UNET_LAYERS), "--text_lora_layers", ",".join(TEXT_LAYERS)]
        new = self.train("new", "--rank", 3, "--lora_alpha", 5, "--train_text_encoder", *layers, *formats)
        for dialect, name in files.items():
            theirs = tiny.draw(self.with_adapters(new / name))
            yield f"They load our adapters, {dialect}", self.ours("--lora", new / name), theirs
        theirs = self.write_theirs()
        for dialect, name in files.items():
            yield f"We load theirs of mixed ranks, {dialect}", self.ours("--lora", self.root / "theirs" / name), theirs
        mixed = self.train("mixed", "--lora", self.root / "theirs/peft", *formats)
        for dialect, name in files.items():
            theirs = tiny.draw(self.with_adapters(mixed / name))
            yield f"They load ours of mixed ranks, {dialect}", self.ours("--lora", mixed / name), theirs

        dora = self.train("dora", "--use_dora", "--lora_alpha", 5, "--train_text_encoder", *layers, *formats)
        for dialect in ["diffusers", "PEFT"]:
            theirs = tiny.draw(self.with_adapters(dora / files[dialect]))
            yield f"They load our DoRA, {dialect}", self.ours("--lora", dora / files[dialect]), theirs
        pipeline, folder = tiny.load(self.model), self.root / "their dora"
        pipeline.unet.add_adapter(peft.LoraConfig(r=2, lora_alpha=2, target_modules=UNET_LAYERS, use_dora=True))
        for weight in filter(lambda weight: weight.requires_grad, pipeline.unet.parameters()):
            weight.data += 0.1 * torch.randn_like(weight)
        weights = diffusers.utils.convert_state_dict_to_diffusers(peft.get_peft_model_state_dict(pipeline.unet))
        type(pipeline).save_lora_weights(folder, unet_lora_layers=weights)
        yield "We load their DoRA", self.ours("--lora", folder), tiny.draw(pipeline)

        for start in ["pissa", "olora"]:
            pipeline, folder = tiny.load(self.model), self.root / start
            config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["to_q", "to_v"], init_lora_weights=start)
            wrapped = peft.get_peft_model(pipeline.unet, config)
            for weight in filter(lambda weight: weight.requires_grad, wrapped.parameters()):
                weight.data += 0.3 * torch.randn_like(weight)
            wrapped.save_pretrained(folder)
            yield f"We load theirs that began as `{start}`", self.ours("--lora", folder), tiny.draw(pipeline)

        full = self.train("full", "--full", "--train_text_encoder")
        yield "They load our full fine-tune", self.ours(model=full), tiny.draw(tiny.load(full))
        options = ["--initializer_token", "cat", "--num_vectors", 2, "--save_as_full_pipeline"]
        token = self.train("token", "--placeholder_token", "<new>", *options)
        pipeline, prompt = tiny.load(self.model), "a <new> hat"
        for suffix in ["", "_2"][: 1 + self.is_sdxl]:
            parts = {name: getattr(pipeline, name + suffix) for name in ["tokenizer", "text_encoder"]}
            pipeline.load_textual_inversion(str(token / f"learned_embeds{suffix}.safetensors"), **parts)
        yield (
            "They load our new token",
            self.ours("--embedding", token, prompt=prompt),
            tiny.draw(pipeline, prompt=prompt),
        )

        theirs = tiny.draw(tiny.load(token), prompt=prompt)
        yield "They load our pipeline with that token", self.ours(model=token, prompt=prompt), theirs

        pipeline, single = tiny.load(self.model), self.root / "single.safetensors"
        expected = tiny.draw(pipeline)
        original.write(pipeline, single)
        yield "We load a single file", self.ours("--config", self.model, model=single), expected
        weights = load_file(single) | {"optimizer_states.0.step": torch.tensor(1.0)}
        step = weights.pop("optimizer_states.0.step")
        torch.save({"state_dict": weights, "global_step": 3, "loops": {"step": step}}, single.with_suffix(".ckpt"))
        yield "We load a `.ckpt`", self.ours("--config", self.model, model=single.with_suffix(".ckpt")), expected
        pipeline.save_pretrained(self.root / "shards", max_shard_size="20KB", variant="fp16")
        yield "We load shards of a variant", self.ours(model=self.root / "shards"), expected
        pipeline.save_pretrained(self.root / "bin", max_shard_size="20KB", safe_serialization=False)
        yield "We load shards of `.bin`", self.ours(model=self.root / "bin"), expected

        self.run(
            "sample", "--model", self.model, "--prompt", tiny.PROMPT, "--steps", 4, "--guidance_scale", 3,
            "--latents", self.root / "latents.safetensors", "--output", self.root / "picture.png",
        )  # fmt: skip
        rounded = torch.tensor(numpy.array(Image.open(self.root / "picture.png")))
        assert (rounded - 255 * expected).abs().max() < 0.52, "the PNG is not their picture"


def main() -> None:

    table: dict[str, list[float]] = {}
    for is_sdxl in [False, True]:
        with tempfile.TemporaryDirectory() as root:
            exchange = Exchange(Path(root), is_sdxl)
            plain = exchange.ours()
            for name, ours, theirs in exchange.rows():
                table.setdefault(name, []).append(float((ours - theirs).norm() / theirs.norm()))
                if name.startswith("They") or "ranks" in name:
                    assert (ours - plain).norm() > 100 * TOLERANCE * plain.norm(), f"{name}: it changes nothing"
    print(f"diffusers {diffusers.__version__}, PEFT {peft.__version__}, PyTorch {torch.__version__}")
    print(f"transformers {transformers.__version__}\n")
    print("| | SD | SDXL |\n|---|---|---|")
    for name, errors in table.items():
        print(f"| {name} | {errors[0]:.1e} | {errors[1]:.1e} |")
    sys.exit(not all(error <= TOLERANCE for errors in table.values() for error in errors))


if __name__ == "__main__":
    main()
