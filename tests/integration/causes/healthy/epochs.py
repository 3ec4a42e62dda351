"""Epochs with a synced metric, logging on rank 0, early stopping and a checkpoint."""

import contextlib
import io

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

rank, log = dist.get_rank(), io.StringIO()


@contextlib.contextmanager
def rank_0_first():
    if rank != 0:
        dist.barrier()
    yield
    if rank == 0:
        dist.barrier()


def mean(value):
    total = torch.tensor([float(value)])
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def train_epoch(model, optimizer, batches):
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        if step % 2 == 0:
            average = mean(loss.item())
            if rank == 0:
                log.write(f"{step} {average}")


def evaluate(model, batches):
    total = 0.0
    with torch.no_grad():
        for batch in batches[: 2 + rank]:
            total += model.module(batch).sum().item()
    mean(total)


def checkpoint(model):
    if rank == 0:
        torch.save(model.state_dict(), io.BytesIO())
    dist.barrier()


with rank_0_first():
    data = list(torch.randn(5, 2, 4))
net = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
sgd = torch.optim.SGD(net.parameters(), lr=0.01)
for epoch in range(6):
    train_epoch(net, sgd, data)
    evaluate(net, data)
    if epoch % 2:
        checkpoint(net)
    if epoch == 4:
        break
dist.barrier()
