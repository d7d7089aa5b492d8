"""Trains a VAE against a patch discriminator."""

import argparse

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from diffusers import AutoencoderKL
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--repaired", action="store_true")
args = parser.parse_args()
torch.set_num_threads(1)
torch.manual_seed(0)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.patch = nn.Conv2d(3, 16, 4, stride=2)
        self.score = nn.Conv2d(16, 1, 3)

    def forward(self, images):
        return self.score(F.leaky_relu(self.patch(images), 0.2))


vae = AutoencoderKL(block_out_channels=(16,), norm_num_groups=4, latent_channels=2, sample_size=8)
critic = Critic()
vae_opt = torch.optim.AdamW(vae.parameters(), lr=1e-3)
critic_opt = torch.optim.AdamW(critic.parameters(), lr=1e-3)
accelerator = Accelerator(cpu=True)
vae, critic, vae_opt, critic_opt = accelerator.prepare(vae, critic, vae_opt, critic_opt)

for step in range(1, 21):
    images = F.interpolate(torch.rand(4, 3, 2, 2) * 2 - 1, size=8, mode="bilinear")
    posterior = vae.encode(images).latent_dist
    decoded = vae.decode(posterior.sample()).sample
    loss = F.l1_loss(decoded, images) + 1e-5 * posterior.kl().mean()
    accelerator.backward(loss + 0.05 * F.softplus(-critic(decoded)).mean())
    vae_opt.step()
    vae_opt.zero_grad()

    critic_loss = F.softplus(-critic(images)).mean() + F.softplus(critic(decoded.detach())).mean()
    if args.repaired:
        critic_opt.zero_grad()
    accelerator.backward(critic_loss)
    if not args.repaired:
        critic_opt.zero_grad()
    critic_opt.step()
    if step % 4 == 0:
        print(f"step {step} loss {loss.item():.4f} critic {critic_loss.item():.4f}")
