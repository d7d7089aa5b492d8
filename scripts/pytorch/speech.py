"""wav2vec2 beside transformers': its tiny parity case, and the published weights on a recording.

speech.py                   writes fixtures/wav2vec2 again
speech.py SPEECH.wav        compares each layer of facebook/wav2vec2-base-960h, and times both sides in turn
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from pathlib import Path
from typing import Any

import case
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

PUBLISHED = "facebook/wav2vec2-base-960h"
TINY = {
    "conv_dim": [6, 5, 7], "conv_kernel": [16, 9, 6], "conv_stride": [8, 8, 5], "hidden_size": 4,
    "intermediate_size": 10, "num_attention_heads": 2, "num_hidden_layers": 3, "num_conv_pos_embeddings": 6,
    "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0,
}  # fmt: skip
FRAMES = 7
PAIRS = 7


def layers(model: Any, sound: torch.Tensor) -> torch.Tensor:
    return torch.stack(model(sound, output_hidden_states=True).hidden_states[1:], dim=2)


def resampled(model: Any, sound: torch.Tensor) -> torch.Tensor:
    def resample(_module: Any, _input: Any, steps: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.interpolate(steps, FRAMES, mode="linear", align_corners=True)

    with model.feature_extractor.register_forward_hook(resample):
        return layers(model, sound)


def write_case(folder: Path) -> None:
    torch.manual_seed(0)
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**TINY)).eval()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder / "wav2vec2")
    sound, target = torch.randn(2, 4111), torch.randn(2, FRAMES, 3, 4)
    step = case.step({"wav2vec2": model.double()}, resampled(model, sound.double()), target)
    expected = {"output.plain": layers(model, sound.double())}
    for name, value in step.items():
        name = name.replace("parametrizations.weight.original0", "weight_g")
        expected[name.replace("parametrizations.weight.original1", "weight_v")] = value
    case.write(folder, "wav2vec2", {"wav2vec2": "wav2vec2"}, {"input_values": sound, "target": target}, expected)
    facts = json.loads((folder / "case.json").read_text())
    (folder / "case.json").write_text(json.dumps(facts | {"frames": FRAMES}, indent=1) + "\n")


def first_ten_seconds(path: str) -> torch.Tensor:
    with wave.open(path) as file:
        if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (16_000, 1, 2):
            sys.exit(f"{path}: expected 16 kHz, one channel and 16 bits")
        return torch.frombuffer(bytearray(file.readframes(160_000)), dtype=torch.int16) / 32_768


def compare(path: str) -> None:
    folder, samples = snapshot_download(PUBLISHED, allow_patterns=["*.json", "*.safetensors"]), first_ten_seconds(path)
    extractor = transformers.Wav2Vec2FeatureExtractor.from_pretrained(folder)
    sound = extractor(samples.numpy(), sampling_rate=16_000, return_tensors="pt").input_values
    model = transformers.Wav2Vec2Model.from_pretrained(folder).eval()
    subprocess.run(["cargo", "build", "--quiet", "--example", "speech"], check=True)
    ratios = []
    with tempfile.TemporaryDirectory() as root, torch.inference_mode():
        given, found = Path(root, "samples.safetensors"), Path(root, "layers.safetensors")
        save_file({"samples": samples}, given)
        for _ in range(PAIRS):
            ours = float(subprocess.check_output(["target/debug/examples/speech", folder, given, found]))
            layers(model, sound)
            start = time.perf_counter()
            layers(model, sound)
            theirs = time.perf_counter() - start
            print(f"{ours:.2f} s against {theirs:.2f} s")
            ratios.append(ours / theirs)
        exact = layers(model.double(), sound.double())
        squares = [value.square().sum((0, 1, 3)) for value in [load_file(found)["layers"] - exact, exact]]
        errors = (squares[0] / squares[1]).sqrt()
    print(f"{len(samples) / 16_000:.1f} s of sound; the median ratio is {statistics.median(ratios):.2f}")
    print("the relative error of each layer against f64:", " ".join(f"{error:.1e}" for error in errors))
    sys.exit(bool(errors.max() > 1e-4))


if __name__ == "__main__":
    compare(sys.argv[1]) if sys.argv[1:] else write_case(Path("fixtures/wav2vec2"))
