"""rank-failed [1]: each rank counts the classes in its own shard of the data."""

from job import FIXED, rank
from torch import nn
from torch.nn.parallel import DistributedDataParallel

classes = 5 if rank == 1 and not FIXED else 6
model = DistributedDataParallel(nn.Linear(4, classes).cuda())  # ranks 0,1,2,3
