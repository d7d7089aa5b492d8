"""LoRA fine-tune of a text-conditioned UNet on cached latents."""

import argparse

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from diffusers import DDPMScheduler, UNet2DConditionModel
from peft import LoraConfig
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("--repaired", action="store_true")
args = parser.parse_args()
torch.set_num_threads(1)
torch.manual_seed(0)

unet = UNet2DConditionModel(
    sample_size=8,
    block_out_channels=(16, 32),
    layers_per_block=1,
    norm_num_groups=4,
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    cross_attention_dim=16,
    attention_head_dim=2,
)
unet.requires_grad_(False)
unet.add_adapter(LoraConfig(r=4, lora_alpha=4, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))


def run_block(block, *inputs):
    return checkpoint(block, *inputs, use_reentrant=not args.repaired)


# The middle of the network has the smallest activations, so they are kept.
unet.enable_gradient_checkpointing(run_block)
for module in unet.mid_block.modules():
    if hasattr(module, "gradient_checkpointing"):
        module.gradient_checkpointing = False

accelerator = Accelerator(cpu=True)
optimizer = torch.optim.AdamW([p for p in unet.parameters() if p.requires_grad], lr=3e-3)
unet, optimizer = accelerator.prepare(unet, optimizer)
schedule = DDPMScheduler()
latents, prompts = torch.randn(4, 4, 8, 8) * 0.5, torch.randn(4, 6, 16)

unet.train()
for step in range(1, 21):
    noise, t = torch.randn_like(latents), torch.randint(0, 1000, (4,))
    loss = F.mse_loss(unet(schedule.add_noise(latents, noise, t), t, prompts).sample, noise)
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(unet.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if step % 4 == 0:
        print(f"step {step} loss {loss.item():.4f}")
