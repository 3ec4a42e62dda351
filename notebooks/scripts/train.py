"""An ordinary GPU training script, with one bug. Run it with: torchrun --nproc-per-node 4"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


def is_good_enough(loss):
    return loss < 0.5


def train(model):
    torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(8):
        loss = (model(torch.randn(4, 8).cuda()) - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if is_good_enough(loss.detach()):
            break
    dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("nccl")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.manual_seed(0)
    model = DDP(nn.Linear(8, 1).cuda())
    train(model)
    dist.destroy_process_group()
