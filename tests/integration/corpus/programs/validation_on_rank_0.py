"""slow-rank [0]: rank 0 validates while its peers start the next iteration."""

from job import FIXED, batches, ddp, rank, world_size

import ddpkit

model = ddp()
for iteration, batch in enumerate(batches()):
    model(batch).sum().backward()  # ranks 1,2,3
    if iteration == 1 and (FIXED or rank == 0):  # cause
        ddpkit.sleep(1200 / world_size if FIXED else 1200)  # ranks 0
