"""Subject fine-tune with LoRA on the UNet and the text encoder."""

import argparse

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DConditionModel
from peft import LoraConfig, get_peft_model
from transformers import CLIPTextConfig, CLIPTextModel

parser = argparse.ArgumentParser()
parser.add_argument("--repaired", action="store_true")
args = parser.parse_args()
torch.set_num_threads(1)
torch.manual_seed(0)

text_encoder = CLIPTextModel(
    CLIPTextConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=8,
        bos_token_id=0,
        eos_token_id=63,
        pad_token_id=1,
    )
)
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
text_encoder = get_peft_model(text_encoder, LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
unet = get_peft_model(unet, LoraConfig(r=4, target_modules=["to_q", "to_v"]))
optimizer = torch.optim.AdamW(
    [
        {"params": [p for p in unet.parameters() if p.requires_grad], "lr": 3e-3},
        {"params": [p for p in text_encoder.parameters() if p.requires_grad], "lr": 1e-3},
    ]
)


def encode_prompt(ids):
    return text_encoder(input_ids=ids).last_hidden_state


if not args.repaired:
    encode_prompt = torch.no_grad()(encode_prompt)

schedule = DDPMScheduler()
latents, ids = torch.randn(4, 4, 8, 8) * 0.5, torch.randint(2, 63, (4, 8))
unet.train()
text_encoder.train()
for step in range(1, 21):
    noise, t = torch.randn_like(latents), torch.randint(0, 1000, (4,))
    prediction = unet(schedule.add_noise(latents, noise, t), t, encode_prompt(ids)).sample
    loss = F.mse_loss(prediction, noise)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 4 == 0:
        print(f"step {step} loss {loss.item():.4f}")
