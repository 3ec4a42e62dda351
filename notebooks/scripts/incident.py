"""A training job that hangs in its first epoch. It starts its own four ranks, on the CPU."""

import ctypes
import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

WORLD_SIZE = 4
NO_LABEL = -100


def load(rank):
    """Six batches of (features, labels). Many samples have no label, as in a scraped data set."""
    generator = torch.Generator().manual_seed(rank)
    batches = []
    for step in range(6):
        batch_id = step * WORLD_SIZE + rank
        labels = [NO_LABEL if (batch_id + 1) % prime == 0 else 1 for prime in (2, 7)]
        batches.append((torch.randn(2, 8, generator=generator), torch.tensor(labels)))
    return batches


def train(rank):
    model = DDP(nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, (features, labels) in enumerate(load(rank)):
        if rank == 0:
            print("step", step, flush=True)
        labelled = int((labels != NO_LABEL).sum())
        if labelled == 0:
            continue
        nn.functional.cross_entropy(model(features), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.barrier()


def main(rank, meeting_place, started_by):
    if sys.platform == "linux":
        # Ubuntu lets a process be read only by those that it names (this is PR_SET_PTRACER).
        ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(started_by), 0, 0, 0)
    dist.init_process_group("gloo", f"file://{meeting_place}", rank=rank, world_size=WORLD_SIZE)
    train(rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        arguments = (os.path.join(folder, "store"), os.getppid())
        mp.start_processes(main, arguments, nprocs=WORLD_SIZE, start_method="fork")
