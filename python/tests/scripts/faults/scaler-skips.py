"""Metric learning with a contrastive loss, in mixed precision."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--repaired", action="store_true")
args = parser.parse_args()
torch.set_num_threads(1)
torch.manual_seed(0)


def contrastive_loss(embeddings, labels):
    squared = (embeddings[:, None] - embeddings[None]).pow(2).sum(-1)
    distance = (squared.clamp_min(1e-6) if args.repaired else squared).sqrt()
    same = labels[:, None] == labels[None]
    return torch.where(same, distance, F.relu(1.5 - distance)).pow(2).mean()


model = nn.Sequential(nn.Linear(20, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 16))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scaler = torch.amp.GradScaler("cpu")
products = torch.randn(8, 20)

for step in range(1, 41):
    labels = torch.randint(0, 8, (32,))
    with torch.autocast("cpu", dtype=torch.float16):
        embeddings = model(products[labels] + 0.7 * torch.randn(32, 20))
    loss = contrastive_loss(F.normalize(embeddings.float()), labels)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 8 == 0:
        print(f"step {step} loss {loss.item():.4f}")
