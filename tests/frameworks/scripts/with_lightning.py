"""Fits a line with Lightning's DDP strategy, on the backend that is named or else its default."""

import os
import sys

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy

losses = []


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x):
        return torch.nn.functional.mse_loss(self.layer(x), x.sum(1, keepdim=True))

    def training_step(self, x, _):
        loss = self(x)
        losses.append(loss.item())
        return loss

    def validation_step(self, x, _):
        self.log("loss", self(x), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


lightning.seed_everything(0)
model, data = Line(), torch.utils.data.DataLoader(torch.randn(192, 4), batch_size=8)
devices = int(os.environ["LOCAL_WORLD_SIZE"])
trainer = lightning.Trainer(
    accelerator=sys.argv[1],
    devices=devices,
    num_nodes=int(os.environ["WORLD_SIZE"]) // devices,
    strategy=DDPStrategy(process_group_backend=sys.argv[2] if len(sys.argv) > 2 else None),
    max_epochs=1,
    logger=False,
)
trainer.fit(model, data)
trainer.validate(model, data)
weights = model.layer.weight
