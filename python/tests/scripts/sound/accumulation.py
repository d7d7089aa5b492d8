"""Image classifier trained with accumulation, and validated before and after each epoch."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.set_num_threads(1)
torch.manual_seed(0)

labels = torch.arange(208) % 4
images = torch.randn(4, 3, 1, 1)[labels] + 2 * torch.randn(208, 3, 8, 8)
loader = DataLoader(TensorDataset(images[:176], labels[:176]), batch_size=8, shuffle=True)
model = nn.Sequential(
    nn.Conv2d(3, 16, 3, bias=False),
    nn.BatchNorm2d(16),
    nn.SiLU(),
    nn.Conv2d(16, 16, 3),
    nn.SiLU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(16, 4),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=8)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)


@torch.no_grad()
def validate(epoch):
    model.eval()
    print(f"epoch {epoch} loss {F.cross_entropy(model(images[176:]), labels[176:]).item():.4f}")
    model.train()


validate(0)
for epoch in range(1, 6):
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
    validate(epoch)
