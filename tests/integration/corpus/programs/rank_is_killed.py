"""rank-failed [3]: the kernel kills a rank that is out of memory."""

import os
import signal

from job import FIXED, batches, ddp, rank

model = ddp()
for iteration, batch in enumerate(batches()):
    if (rank, iteration) == (3, 2) and not FIXED:
        os.kill(os.getpid(), signal.SIGKILL)
    model(batch).sum().backward()  # ranks 0,1,2,3
