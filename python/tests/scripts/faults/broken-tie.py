"""Resumes an LSTM language model from a checkpoint without initialising it twice."""

import argparse
import io

import torch
import torch.nn.functional as F
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--repaired", action="store_true")
args = parser.parse_args()
torch.set_num_threads(1)
torch.manual_seed(0)


class WordModel(nn.Module):
    def __init__(self, vocab=40, dim=32):
        super().__init__()
        self.embed = nn.Embedding(vocab, dim)
        self.lstm = nn.LSTM(dim, dim, batch_first=True)
        self.decoder = nn.Linear(dim, vocab)
        self.decoder.weight = self.embed.weight

    def forward(self, ids):
        return self.decoder(self.lstm(self.embed(ids))[0])


saved = io.BytesIO()
torch.save(WordModel().state_dict(), saved)
saved.seek(0)

with torch.device("meta"):
    model = WordModel()
model.to_empty(device="cpu")
model.load_state_dict(torch.load(saved))
if args.repaired:
    model.decoder.weight = model.embed.weight

optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(1, 41):
    text = (torch.randint(0, 40, (16, 1)) + torch.randint(1, 3, (16, 1)) * torch.arange(13)) % 40
    loss = F.cross_entropy(model(text[:, :-1]).transpose(1, 2), text[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if step % 8 == 0:
        print(f"step {step} loss {loss.item():.4f}")
