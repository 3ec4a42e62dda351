"""Pairs of ranks inside the world, a ring of sends, and objects gathered on rank 0."""

import torch
import torch.distributed as dist

rank, size = dist.get_rank(), dist.get_world_size()
pair, _ = dist.new_subgroups(2)


def layer(hidden):
    hidden.mul_(0.5)
    dist.all_reduce(hidden, group=pair)


def pass_along(hidden):
    if rank % 2 == 0:
        dist.send(hidden, rank + 1)
    else:
        dist.recv(hidden, rank - 1)


def collect(value):
    if rank == 0:
        dist.gather_object(value, [None] * size)
    else:
        dist.gather_object(value)


for step in range(5):
    state = torch.ones(4)
    for _depth in range(3):
        layer(state)
    pass_along(state)
    dist.all_reduce(state)
    if step == 3:
        collect(step)
shards = [torch.zeros(4) for _ in range(size)]
dist.all_gather(shards, state)
