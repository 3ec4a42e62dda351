"""A loop by step count, with gradient accumulation, a guarded step and a root's own broadcast."""

import contextlib
import itertools

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Trainer:
    def __init__(self):
        self.rank = dist.get_rank()
        self.model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.batches = itertools.cycle(torch.randn(3, 2, 4))
        self.history = []

    def share_rate(self):
        rate = torch.tensor([0.01])
        if self.rank == 0:
            dist.broadcast(rate, 0)
        else:
            dist.broadcast(rate, 0)

    def accumulate(self):
        for micro in range(3):
            hold = micro < 2
            with self.model.no_sync() if hold else contextlib.nullcontext():
                self.model(next(self.batches)).mean().backward()

    def report(self):
        for name in "loss", "accuracy":
            value = torch.ones(1)
            dist.all_reduce(value)
            self.history.append((name, value))

    def fit(self):
        steps = iter(range(6))
        while (step := next(steps, None)) is not None:
            try:
                self.accumulate()
                self.optimizer.step()
                self.report()
            except OSError:
                self.history.clear()
            self.optimizer.zero_grad()
            if step % 3 == 2:
                self.share_rate()


trainer = Trainer()
try:
    trainer.fit()
finally:
    dist.barrier()
