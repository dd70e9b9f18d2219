"""Trains a tiny GPT-2 with transformers' Trainer, which runs on accelerate."""

import os
import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(int(os.environ["RANK"]))
config = GPT2Config(vocab_size=32, n_positions=16, n_embd=32, n_layer=1, n_head=2)
model = GPT2LMHeadModel(config)
sequences = (torch.arange(96)[:, None] + torch.arange(16)) % 32
data = [{"input_ids": tokens, "labels": tokens} for tokens in sequences]
arguments = TrainingArguments(
    output_dir="output",
    use_cpu=sys.argv[1] == "cpu",
    per_device_train_batch_size=4,
    num_train_epochs=1,
    learning_rate=1e-2,
    logging_steps=1,
    report_to=[],
)
trainer = Trainer(model=model, args=arguments, train_dataset=data, eval_dataset=data)
trainer.train()
trainer.evaluate()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
weights = model.lm_head.weight
