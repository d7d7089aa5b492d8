"""Runs the same training step in gradzoo and in PyTorch, in turn, and prints the median ratios and their range.

PyTorch first runs once in each of its ways, and the pairs take the fastest.
"""

import argparse
import json
import statistics
import subprocess
import sys

CASES = {
    "headline": "--family sd15 --latent 64 --lora unet --ckpt off",
    "bf16": "--family sd15 --latent 64 --lora unet --ckpt off --precision bf16",
    "checkpointed": "--family sd15 --latent 64 --lora unet --ckpt block",
    "sdxl": "--family sdxl --latent 32 --lora unet --ckpt off",
    "full": "--family sd15 --latent 64 --lora off --ckpt off",
}
WAYS = {
    "eager": [],
    "channels-last": ["--channels-last"],
    "compiled": ["--compile"],
    "compiled-channels-last": ["--compile", "--channels-last"],
}
OURS, THEIRS = ["target/debug/gradzoo-bench", "step"], [sys.executable, "scripts/pytorch/step.py"]


def measure(command: list[str]) -> dict[str, float]:
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    return dict(json.loads(lines[-1]))


def fastest(ways: list[str], arguments: list[str]) -> str:
    if len(ways) == 1:
        return ways[0]
    times = {way: measure(THEIRS + arguments + WAYS[way])["step_s"] for way in ways}
    print(", ".join(f"{way} {seconds:.1f} s" for way, seconds in times.items()), file=sys.stderr)
    return min(ways, key=lambda way: times[way])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"some of {', '.join(CASES)}")
    parser.add_argument("--ways", nargs="+", default=list(WAYS), choices=list(WAYS), help="those that PyTorch tries")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--steps", default="3", help="the timed steps of each run")
    options = parser.parse_args()

    print("| Case | gradzoo | PyTorch | Ratio | gradzoo | PyTorch | Ratio |\n|---|---|---|---|---|---|---|")
    for case in options.cases:
        arguments = [*CASES[case].split(), "--steps", options.steps]
        way = fastest(options.ways, arguments)
        pairs = [[measure(OURS + arguments), measure(THEIRS + arguments + WAYS[way])] for _ in range(options.pairs)]
        cells = [f"{case}, against {way}"]
        for key, unit, scale in [("step_s", "s", 1), ("peak_rss_bytes", "GB", 1e-9)]:
            cells += [f"{scale * statistics.median(pair[side][key] for pair in pairs):.1f} {unit}" for side in [0, 1]]
            ratios = [ours[key] / theirs[key] for ours, theirs in pairs]
            cells.append(f"{statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
