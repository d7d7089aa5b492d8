"""Unconditional diffusion model with a short warm-up."""

import argparse

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.optimization import get_scheduler

parser = argparse.ArgumentParser()
parser.add_argument("--repaired", action="store_true")
args = parser.parse_args()
torch.set_num_threads(1)
torch.manual_seed(0)

model = UNet2DModel(
    sample_size=8,
    in_channels=1,
    out_channels=1,
    block_out_channels=(16, 16),
    layers_per_block=1,
    down_block_types=("DownBlock2D",) * 2,
    up_block_types=("UpBlock2D",) * 2,
    norm_num_groups=4,
    add_attention=False,
)
noise_scheduler = DDPMScheduler()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
lr_scheduler = get_scheduler("constant_with_warmup", optimizer, num_warmup_steps=4)

for step in range(1, 31):
    images = F.interpolate(torch.rand(4, 1, 2, 2) * 2 - 1, size=8)
    noise, t = torch.randn_like(images), torch.randint(0, 1000, (4,))
    loss = F.mse_loss(model(noise_scheduler.add_noise(images, noise, t), t).sample, noise)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if args.repaired:
        lr_scheduler.step()
    optimizer.zero_grad()
    if step % 6 == 0:
        print(f"step {step} loss {loss.item():.4f}")
