"""Fine-tunes BERT for sentence classification with SGD."""

import torch
from transformers import BertConfig, BertForSequenceClassification

torch.set_num_threads(1)
torch.manual_seed(0)

model = BertForSequenceClassification(
    BertConfig(
        vocab_size=48,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=12,
        num_labels=3,
        initializer_range=0.1,
    )
)
# Biases as a pretrained model would have them.
for name, p in model.named_parameters():
    if name.endswith("bias"):
        torch.nn.init.normal_(p, std=0.1)

optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
model.train()
for step in range(1, 41):
    labels = torch.randint(0, 3, (16,))
    loss = model(input_ids=labels[:, None] * 16 + torch.randint(0, 16, (16, 12)), labels=labels).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 8 == 0:
        print(f"step {step} loss {loss.item():.4f}")
