"""collective-mismatch [0]: a metric is gathered on the main process only."""

import sys

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

accelerator = Accelerator()
model = nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = DataLoader(torch.randn(12, 4), batch_size=2, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for batch in loader:
    loss = model(batch).sum()
    accelerator.backward(loss)
    optimizer.step()
if accelerator.is_main_process or "--fixed" in sys.argv:  # cause
    accelerator.gather(loss)  # ranks 0
accelerator.wait_for_everyone()  # ranks 1,2
accelerator.end_training()
