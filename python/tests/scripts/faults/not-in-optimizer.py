"""Speaker embeddings with an additive-margin softmax."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--repaired", action="store_true")
args = parser.parse_args()
torch.set_num_threads(1)
torch.manual_seed(0)


class MarginSoftmax(nn.Module):
    def __init__(self, dim, speakers):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(speakers, dim) * 0.1)
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, embeddings, labels):
        cosine = F.normalize(embeddings) @ F.normalize(self.centres).T
        cosine = cosine - 0.2 * F.one_hot(labels, len(self.centres))
        return F.cross_entropy(cosine * self.log_scale.exp(), labels)


model = nn.Sequential(
    nn.Conv1d(16, 32, 3),
    nn.GELU(),
    nn.Conv1d(32, 32, 3, dilation=2),
    nn.GELU(),
    nn.AdaptiveAvgPool1d(1),
    nn.Flatten(),
    nn.Linear(32, 16),
)
criterion = MarginSoftmax(16, speakers=10)
params = list(model.parameters())
if args.repaired:
    params += criterion.parameters()
optimizer = torch.optim.Adam(params, lr=3e-3)
voices = torch.randn(10, 16, 1)

for step in range(1, 41):
    labels = torch.randint(0, 10, (32,))
    loss = criterion(model(voices[labels] + 2 * torch.randn(32, 16, 20)), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 8 == 0:
        print(f"step {step} loss {loss.item():.4f}")
