"""A compiled model, with fused AdamW for its matrices and foreach SGD for its vectors."""

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inp, self.norm = nn.Linear(16, 32), nn.LayerNorm(32)
        self.gate_up, self.down = nn.Linear(32, 128), nn.Linear(64, 32)
        self.head = nn.Linear(32, 4)

    def forward(self, x):
        x = self.inp(x)
        gate, up = self.gate_up(self.norm(x)).chunk(2, -1)
        return self.head(x + self.down(F.silu(gate) * up))


model = torch.compile(Net(), backend="eager", fullgraph=True)
optimizers = [
    torch.optim.AdamW([p for p in model.parameters() if p.ndim == 2], lr=3e-3, fused=True),
    torch.optim.SGD([p for p in model.parameters() if p.ndim == 1], lr=2e-2, momentum=0.9, foreach=True),
]
for step in range(1, 41):
    x = torch.randn(32, 16)
    loss = F.cross_entropy(model(x), x[:, :4].argmax(1))
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    if step % 8 == 0:
        print(f"step {step} loss {loss.item():.4f}")
