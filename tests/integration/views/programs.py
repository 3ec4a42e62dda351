UNEVEN = """\
def train(batches):
    for x in batches:
        dist.all_reduce(x)
    dist.barrier()

train(torch.ones(3 if rank == 2 else 4, 2))
"""

LATE = """\
x = torch.ones(5)
dist.all_reduce(x)
if rank == 0:
    ddpkit.sleep(900)
for work in [dist.all_reduce(x, async_op=True) for _ in range(8)]:
    work.wait()
"""

HOSTILE = "<img src=x onerror=alert(1)>"
