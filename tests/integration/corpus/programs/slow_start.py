"""slow-rank [0]: rank 0 caches the data set while the others wait for it."""

from datetime import timedelta

import torch.distributed as dist
from job import FIXED, rank

import ddpkit

patient = dist.new_group(timeout=timedelta(hours=3)) if FIXED else None
if rank == 0:  # cause
    ddpkit.sleep(3600)  # ranks 0
dist.barrier(patient)  # ranks 1,2,3
