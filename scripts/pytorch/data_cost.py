"""Measures what `gradzoo train` spends on its pictures: the memory for their number, and the time to load one.

The model is tiny, with a VAE that makes 8×8 latents of 512×512 pixels, so that nearly all of the cost is the data's.
A picture's time is what an uncached step takes more than a cached one, so it includes that VAE.
"""

import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from PIL import Image

STEPS, PAIRS, LEVELS = 20, 3, 7


def write_model(folder: Path) -> None:
    shutil.copytree("fixtures/pipelines/sd", folder)
    config = json.loads((folder / "vae/config.json").read_text())
    config |= {"block_out_channels": [2] * LEVELS, "norm_num_groups": 1}
    config |= {"down_block_types": ["DownEncoderBlock2D"] * LEVELS, "up_block_types": ["UpDecoderBlock2D"] * LEVELS}
    (folder / "vae/config.json").write_text(json.dumps(config))


def write_pictures(folder: Path, count: int, size: tuple[int, int]) -> Path:
    folder.mkdir()
    channels = [
        Image.effect_noise(size, 12),
        Image.effect_mandelbrot(size, (-2, -1, 1, 1), 30),
        Image.effect_noise(size, 4),
    ]
    Image.merge("RGB", channels).save(folder / "0.jpg", quality=90)
    for number in range(count):
        if number:
            (folder / f"{number}.jpg").hardlink_to(folder / "0.jpg")
        (folder / f"{number}.txt").write_text(f"the cat in hat {number}")
    return folder


def train(root: Path, data: Path, *options: str) -> tuple[float, float]:
    """The seconds of the run, and its peak memory in MB."""
    command = [
        "target/debug/gradzoo", "train", "--model", root / "model", "--random_weights", "--data", data,
        "--resolution", 512, "--steps", STEPS, "--output", tempfile.mkdtemp(dir=root), *options,
    ]  # fmt: skip
    start = time.perf_counter()
    child = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, usage.ru_maxrss / 1000


def main(root: Path) -> None:
    write_model(root / "model")
    for count in [100, 10_000]:
        seconds, memory = train(root, write_pictures(root / str(count), count, (768, 512)))
        print(f"{count} pictures of 768x512: {memory:.0f} MB, and {seconds:.1f} s for the whole run")
    for width, height in [(1024, 768), (4032, 3024)]:
        data = write_pictures(root / f"{width}x{height}", 1, (width, height))
        pairs = [train(root, data)[0] - train(root, data, "--cache_latents")[0] for _ in range(PAIRS)]
        print(f"Loading a JPEG of {width}x{height}: {statistics.median(pairs) / STEPS:.3f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
