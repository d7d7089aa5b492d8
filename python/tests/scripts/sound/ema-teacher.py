"""Semi-supervised classifier with a mean teacher."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)

student = nn.Sequential(nn.Linear(16, 48, bias=False), nn.BatchNorm1d(48), nn.GELU(), nn.Linear(48, 5))
teacher = copy.deepcopy(student).requires_grad_(False).eval()
optimizer = torch.optim.SGD(student.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
centres = torch.randn(5, 16)

for step in range(1, 41):
    labels = torch.randint(0, 5, (48,))
    x = centres[labels] + torch.randn(48, 16)
    logits = student(x + 0.3 * torch.randn_like(x))
    loss = F.cross_entropy(logits[:16], labels[:16]) + F.mse_loss(logits.softmax(1), teacher(x).softmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.lerp_(fast, 0.1)
        for slow, fast in zip(teacher.buffers(), student.buffers(), strict=True):
            slow.copy_(fast)
    if step % 8 == 0:
        print(f"step {step} loss {loss.item():.4f}")
