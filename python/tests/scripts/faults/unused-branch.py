"""Fine-tunes a CLIP text encoder together with the decoder it conditions."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from transformers import CLIPTextConfig, CLIPTextModel

parser = argparse.ArgumentParser()
parser.add_argument("--repaired", action="store_true")
args = parser.parse_args()
torch.set_num_threads(1)
torch.manual_seed(0)

text_encoder = CLIPTextModel(
    CLIPTextConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=4,
        max_position_embeddings=8,
        bos_token_id=0,
        eos_token_id=63,
        pad_token_id=1,
    )
)
decoder = nn.Sequential(nn.Linear(32, 64), nn.SiLU(), nn.Linear(64, 16))
if args.repaired:
    for name, p in text_encoder.named_parameters():
        p.requires_grad_("layers.2." not in name and "final_layer_norm" not in name)

params = [p for m in (text_encoder, decoder) for p in m.parameters() if p.requires_grad]
optimizer = torch.optim.AdamW(params, lr=2e-3)
clip_skip = 2
codebook = torch.randn(64, 16)

text_encoder.train()
for step in range(1, 31):
    ids = torch.randint(2, 63, (16, 8))
    states = text_encoder(ids, output_hidden_states=True).hidden_states
    loss = F.mse_loss(decoder(states[-clip_skip]), codebook[ids])
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(params, 1.0)
    optimizer.step()
    if step % 6 == 0:
        print(f"step {step} loss {loss.item():.4f}")
