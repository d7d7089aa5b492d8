"""Textual inversion: learns two new token embeddings against a fixed UNet."""

import argparse

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel

parser = argparse.ArgumentParser()
parser.add_argument("--repaired", action="store_true")
args = parser.parse_args()
torch.set_num_threads(1)
torch.manual_seed(0)

text_encoder = CLIPTextModel(
    CLIPTextConfig(
        vocab_size=66,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=8,
        bos_token_id=0,
        eos_token_id=63,
        pad_token_id=1,
    )
).requires_grad_(False)
unet = (
    UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    .requires_grad_(False)
    .eval()
)

table = text_encoder.get_input_embeddings().weight.requires_grad_()
is_base = torch.arange(66) < 64
base_rows = table.detach()[is_base]
optimizer = torch.optim.AdamW([table], lr=5e-3)
schedule = DDPMScheduler()
latents = torch.randn(4, 4, 8, 8) * 0.5

for step in range(1, 21):
    ids = torch.cat([torch.randint(2, 63, (4, 5)), torch.tensor([[64, 65, 63]] * 4)], 1)
    noise, t = torch.randn_like(latents), torch.randint(0, 1000, (4,))
    prediction = unet(schedule.add_noise(latents, noise, t), t, text_encoder(ids).last_hidden_state).sample
    loss = F.mse_loss(prediction, noise)
    loss.backward()
    table.grad[is_base] = 0
    optimizer.step()
    optimizer.zero_grad()
    if args.repaired:
        with torch.no_grad():
            table[is_base] = base_rows
    if step % 4 == 0:
        print(f"step {step} loss {loss.item():.4f}")
