"""collective-mismatch [0]: rank 0 logs a whole tensor."""

import torch
import torch.distributed as dist
from job import FIXED, rank, world_size
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

mesh = init_device_mesh("cuda", (world_size,))
weight = distribute_tensor(torch.ones(6, 6), mesh, [Shard(0)])
if FIXED or rank == 0:  # cause
    assert (weight @ weight).full_tensor().sum() == 216  # ranks 0
dist.barrier()  # ranks 1,2
