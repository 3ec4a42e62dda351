"""What the corpus's programs share. Importing it joins the default group."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FIXED = "--fixed" in sys.argv
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("nccl")
torch.cuda.set_device(rank)


def ddp(*layers, **options):
    model = layers[0] if len(layers) == 1 else nn.Sequential(nn.Linear(4, 4), *layers)
    return DistributedDataParallel(model.cuda(), device_ids=[rank], **options)


def batches(number=3):
    return list(torch.randn(number, 2, 4, device="cuda"))
