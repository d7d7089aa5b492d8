"""The time and memory of 200 steps of distilgpt2, with and without `python -m gradzoo watch`, in paired runs."""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time

STEPS = 200
PREFIX = "measured: "


def train(mode: str, tokens: int) -> None:
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    if mode == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))
    optimizer = torch.optim.AdamW([own for own in model.parameters() if own.requires_grad], lr=1e-4, fused=True)
    start = time.perf_counter()
    for _ in range(STEPS):
        ids = torch.randint(0, 1000, (1, tokens))
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(PREFIX + json.dumps([time.perf_counter() - start, peak, loss.item()]))


def measure(command: list[str]) -> list[float]:
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return next(json.loads(line.removeprefix(PREFIX)) for line in output.splitlines() if line.startswith(PREFIX))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["lora", "full"])
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--train", action="store_true", help="be one of the runs")
    options = parser.parse_args()
    if options.train:
        return train(options.mode, options.tokens)

    plain = [sys.executable, __file__, options.mode, "--tokens", str(options.tokens), "--train"]
    times, peaks = [], []
    for _ in range(options.pairs):
        alone, watched = measure(plain), measure([sys.executable, "-m", "gradzoo", "watch", "--", *plain])
        assert alone[2] == watched[2], "the watcher has changed the loss"
        times.append(watched[0] / alone[0])
        peaks.append(watched[1] / alone[1])
        print(f"{alone[0]:.1f} s and {alone[1] / 1e6:.2f} GB, watched {watched[0]:.1f} s and {watched[1] / 1e6:.2f} GB")
    print(f"median ratios: time {statistics.median(times):.3f}, memory {statistics.median(peaks):.3f}")


if __name__ == "__main__":
    main()
