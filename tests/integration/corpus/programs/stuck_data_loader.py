"""slow-rank [2]: a DataLoader worker hangs."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist
from job import FIXED, rank
from torch.utils.data import DataLoader


class Samples:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if (rank, index) == (2, 2) and not FIXED:
            time.sleep(3600)
        return torch.ones(4)


loader = iter(DataLoader(Samples(), num_workers=1))
dist.all_reduce(next(loader))
group = dist.new_group(timeout=timedelta(seconds=600 if FIXED else 3))
for batch in loader:  # ranks 2
    dist.all_reduce(batch, group=group)  # ranks 0,1,3
