"""A second default group after the first, with other subgroups under the same names."""

import torch
import torch.distributed as dist
from job import rank

import ddpkit

dist.barrier(dist.new_group([0, 1]))
dist.barrier()
dist.destroy_process_group()
ddpkit.sleep(rank)
dist.init_process_group("nccl")
dist.all_reduce(torch.ones(1).cuda(), group=dist.new_group([1, 2, 3]))
dist.barrier()
