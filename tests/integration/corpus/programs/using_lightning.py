"""collective-mismatch [0]: a synced metric is logged on rank 0 only."""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def training_step(self, batch):
        loss = self.layer(batch).sum()
        if self.global_rank == 0 or "--fixed" in sys.argv:  # cause
            self.log("loss", loss, sync_dist=True)  # ranks 0
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


trainer = lightning.Trainer(
    accelerator="gpu", devices=8, max_epochs=2, logger=False, enable_checkpointing=False
)
trainer.fit(Model(), DataLoader(torch.randn(12, 4), batch_size=2))  # ranks 1,2
