"""LoRA fine-tune of a small Mistral, with reentrant checkpointing."""

import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import MistralConfig, MistralForCausalLM, Trainer, TrainingArguments

torch.set_num_threads(1)
torch.manual_seed(0)

model = MistralForCausalLM(
    MistralConfig(
        vocab_size=48,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
)
model.enable_input_require_grads()
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear"))
texts = (torch.randint(0, 48, (256, 1)) + torch.arange(16)) % 48
dataset = [{"input_ids": ids, "labels": ids} for ids in texts]

with tempfile.TemporaryDirectory() as out:
    settings = TrainingArguments(
        out,
        max_steps=30,
        per_device_train_batch_size=8,
        learning_rate=5e-3,
        logging_steps=6,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": True},
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    Trainer(model, settings, train_dataset=dataset).train()
