"""Fits a small network with each stage of DeepSpeed's ZeRO in turn."""

import deepspeed
import torch

torch.manual_seed(0)
model, losses = None, []
for stage in (1, 2, 3):
    config = {
        "train_micro_batch_size_per_gpu": 32,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
    }
    previous = model
    model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    if previous is not None:
        model.load_state_dict(previous.state_dict())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    torch.manual_seed(stage * 100 + engine.global_rank)
    for x in torch.randn(6, 32, 4).to(engine.device):
        loss = torch.nn.functional.mse_loss(engine(x), x.sum(1, keepdim=True))
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
with deepspeed.zero.GatheredParameters(model[0].weight):
    weights = model[0].weight.clone()
