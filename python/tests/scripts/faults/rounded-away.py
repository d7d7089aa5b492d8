"""Continued pre-training of a small Llama in bfloat16."""

import argparse
import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--repaired", action="store_true")
args = parser.parse_args()
torch.set_num_threads(1)
torch.manual_seed(0)

model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=48,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
)
model.to(torch.float32 if args.repaired else torch.bfloat16)
texts = (torch.randint(0, 48, (256, 1)) + torch.arange(16)) % 48
dataset = [{"input_ids": ids, "labels": ids} for ids in texts]

with tempfile.TemporaryDirectory() as out:
    settings = TrainingArguments(
        out,
        max_steps=40,
        per_device_train_batch_size=8,
        learning_rate=1e-3,
        bf16=True,
        logging_steps=8,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    Trainer(model, settings, train_dataset=dataset).train()
