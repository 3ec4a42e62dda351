"""Object collectives, whose pickles differ in size."""

import torch.distributed as dist
from job import rank, world_size

mine, everyone = "x" * 100**rank, [None] * world_size
dist.all_gather_object(everyone, mine)
dist.gather_object(mine, everyone if rank == 1 else None, dst=1)
dist.scatter_object_list(box := [None], everyone if rank == 2 else None, src=2)
assert box == [mine]
dist.broadcast_object_list(box, src=3)
if rank == 0:
    dist.send_object_list([everyone], dst=1)
elif rank == 1:
    dist.recv_object_list(box, src=0)
