"""collective-mismatch [0]: a synced metric is logged on rank 0 only."""

import os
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
        assert ("TORCHELASTIC_RUN_ID" in os.environ) == (sys.argv[1] != "ddp_spawn")
        loss = self.layer(batch).sum()
        if self.global_rank == 0 or "--fixed" in sys.argv:  # cause
            self.log("loss", loss, sync_dist=True)  # ranks 0
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    trainer = lightning.Trainer(
        accelerator="gpu", devices=[2, 5], strategy=sys.argv[1], max_epochs=1, logger=False
    )
    trainer.fit(Model(), DataLoader(torch.randn(12, 4), batch_size=2))
    print("training has", trainer.state.status.value)
