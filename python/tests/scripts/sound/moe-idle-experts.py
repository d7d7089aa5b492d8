"""A top-1 mixture of twelve experts, trained on small batches."""

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Mixture(nn.Module):
    def __init__(self, dim=16, count=12):
        super().__init__()
        self.router = nn.Linear(dim, count, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(dim, 32), nn.GELU(), nn.Linear(32, dim)) for _ in range(count)
        )
        self.head = nn.Linear(dim, 4)

    def forward(self, x):
        probabilities = self.router(x).softmax(1)
        weight, choice = probabilities.max(1)
        update = torch.zeros_like(x)
        for e in choice.unique().tolist():
            update[choice == e] = self.experts[e](x[choice == e])
        load = F.one_hot(choice, len(self.experts)).float().mean(0)
        return self.head(x + weight[:, None] * update), len(self.experts) * load @ probabilities.mean(0)


model = Mixture()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for step in range(1, 41):
    x = torch.randn(8, 16)
    logits, balance = model(x)
    loss = F.cross_entropy(logits, x[:, :4].argmax(1)) + 0.05 * balance
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 8 == 0:
        print(f"step {step} loss {loss.item():.4f}")
