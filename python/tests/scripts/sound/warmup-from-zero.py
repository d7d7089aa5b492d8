"""Class-conditional DiT with zero-initialised output layers, a warm-up and a cosine decay."""

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, DiTTransformer2DModel
from diffusers.optimization import get_cosine_schedule_with_warmup

torch.set_num_threads(1)
torch.manual_seed(0)

model = DiTTransformer2DModel(
    sample_size=8,
    patch_size=2,
    in_channels=2,
    out_channels=2,
    num_layers=2,
    num_attention_heads=2,
    attention_head_dim=16,
    num_embeds_ada_norm=4,
)
for layer in [model.proj_out_1, model.proj_out_2, *(b.norm1.linear for b in model.transformer_blocks)]:
    torch.nn.init.zeros_(layer.weight)
    torch.nn.init.zeros_(layer.bias)

optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, weight_decay=0.0)
lr_scheduler = get_cosine_schedule_with_warmup(optimizer, 10, 40)
noise_scheduler = DDPMScheduler()
classes = torch.randn(4, 2, 8, 8) * 0.5

for step in range(1, 41):
    labels, t = torch.randint(0, 4, (8,)), torch.randint(0, 1000, (8,))
    noise = torch.randn(8, 2, 8, 8)
    loss = F.mse_loss(model(noise_scheduler.add_noise(classes[labels], noise, t), t, labels).sample, noise)
    loss.backward()
    optimizer.step()
    lr_scheduler.step()
    optimizer.zero_grad()
    if step % 8 == 0:
        print(f"step {step} loss {loss.item():.4f}")
