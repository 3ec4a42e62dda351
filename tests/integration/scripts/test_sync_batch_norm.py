import pytest
import torch
from torch import nn


def train_once(layer, batch, weights):
    batch = batch.clone().requires_grad_()
    output = layer(batch)
    (output * weights).sum().backward()
    return {
        "output": output.detach(),
        "input grad": torch.zeros_like(batch) if batch.grad is None else batch.grad,
        "grads": [torch.zeros_like(p) if p.grad is None else p.grad for p in layer.parameters()],
        "buffers": list(layer.buffers()),
    }


@pytest.mark.parametrize(
    ("plain", "shape", "shares", "options"),
    [
        (nn.BatchNorm1d, (3,), [2, 2, 2], {}),
        (nn.BatchNorm2d, (3, 4, 5), [1, 4, 2], {"momentum": None}),
        (nn.BatchNorm2d, (3, 2, 2), [3, 0, 2], {}),
        (nn.BatchNorm3d, (3, 2, 2, 2), [2, 1, 2], {"affine": False, "track_running_stats": False}),
    ],
)
def test_it_equals_batch_norm_on_the_joined_batch(spawn, plain, shape, shares, options):
    torch.manual_seed(0)
    batch, weights = 3 * torch.randn(2, sum(shares), *shape, dtype=torch.float64) + 1
    layer = plain(3, **options).double()
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    world = spawn(3)
    world.push(train_once=train_once, layer=layer, shards=batch.split(shares))
    world.push(weights=weights.split(shares))

    world.run("""
        layer = torch.nn.SyncBatchNorm.convert_sync_batchnorm(layer)
        result = train_once(layer, shards[rank], weights[rank])
    """)

    results = [world.eval("result", rank) for rank in range(3)]
    expected = train_once(layer, batch, weights)
    for name in "output", "input grad":
        torch.testing.assert_close(torch.cat([each[name] for each in results]), expected[name])
    summed = [sum(grads) for grads in zip(*(each["grads"] for each in results), strict=True)]
    torch.testing.assert_close(summed, expected["grads"])
    for each in results:
        torch.testing.assert_close(each["buffers"], expected["buffers"])


def test_it_makes_its_real_collectives_under_ddp_and_autocast(spawn):
    world = spawn(2)
    world.run("""
        from torch import nn
        layers = nn.Sequential(nn.Linear(3, 3), nn.SyncBatchNorm(3))
        model = nn.parallel.DistributedDataParallel(layers)
        with torch.autocast("cpu", torch.bfloat16):
            output = model(torch.randn(4, 3))
        output.sum().backward()
    """)

    assert not world.diagnose().findings
    assert world.eval("output.dtype") == torch.bfloat16
    calls = [(call.op, call.issuer) for call in world.snapshot().ranks[0].collectives]
    assert calls[-3:] == [
        ("all_gather", "SyncBatchNorm forward"),
        ("all_reduce", "SyncBatchNorm backward"),
        ("all_reduce", "gradient bucket 0"),
    ]
