"""What `gradzoo-bench step` does, in PyTorch with diffusers and PEFT. The last line is JSON."""

import argparse
import json
import resource
import statistics
import time

import diffusers
import peft
import torch

WARM_UP = 2


def main() -> None:
    parser = argparse.ArgumentParser()
    for name, default in {"family": "sd15", "lora": "unet", "ckpt": "off", "device": "cpu", "precision": "f32"}.items():
        parser.add_argument(f"--{name}", default=default)
    parser.add_argument("--latent", type=int, default=64)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()

    with open(f"fixtures/manifests/{options.family}-unet.config.json") as file:
        config = json.load(file)
    with torch.device(options.device):
        unet = diffusers.UNet2DConditionModel.from_config(config).train()
        noisy, noise = torch.randn(2, 1, 4, options.latent, options.latent)
        inputs = {"encoder_hidden_states": torch.randn(1, 77, config["cross_attention_dim"])}
        if options.family == "sdxl":
            added = {"text_embeds": torch.randn(1, 1280), "time_ids": torch.tensor([[1024.0, 1024, 0, 0, 1024, 1024]])}
        else:
            added = None
    dtype = torch.bfloat16 if options.precision == "bf16" else torch.float32
    if options.lora == "unet":
        unet.requires_grad_(False).to(dtype)
        unet.add_adapter(peft.LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    if options.ckpt == "block":
        unet.enable_gradient_checkpointing()
    trained = [parameter for parameter in unet.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.data = parameter.data.float()
    optimizer = torch.optim.AdamW(trained, lr=1e-4)
    if options.channels_last:
        unet, noisy = unet.to(memory_format=torch.channels_last), noisy.to(memory_format=torch.channels_last)
    if options.compile:
        unet = torch.compile(unet)

    times = []
    for _ in range(WARM_UP + options.steps):
        start = time.perf_counter()
        with torch.autocast(options.device, dtype, enabled=dtype != torch.float32):
            prediction = unet(noisy, 500, **inputs, added_cond_kwargs=added).sample
        loss = torch.nn.functional.mse_loss(prediction.float(), noise)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        times.append(time.perf_counter() - start)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    pools = torch.cuda.memory_reserved(options.device) if options.device.startswith("cuda") else None
    print(json.dumps({"step_s": statistics.median(times[WARM_UP:]), "peak_rss_bytes": peak, "device_bytes": pools}))


if __name__ == "__main__":
    main()
