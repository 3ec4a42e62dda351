import pytest

from tests.helpers import only_finding
from tests.integration.corpus.verdicts import assert_clean

PLACEMENTS = """
    import io, pickle
    from torch import nn
    assert torch.cuda.is_available()
    if rank < 0 or not torch.cuda.is_available():
        sys.exit("this needs a GPU")
    if torch.cuda.is_available():
        raise AssertionError("a script that has a CPU path should take it")
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl", device_id=device)
    x = torch.arange(4.0)
    torch.save(x, file := io.BytesIO())
    file.seek(0)
    with device:
        default = torch.arange(4.0)
    for placed in [
        x.cuda(), x.cuda(rank, non_blocking=True), x.to(rank), x.to(f"cuda:{rank}"), default,
        x.to(device=device), x.to(torch.cuda.current_device()), x.pin_memory(),
        torch.tensor([0.0, 1, 2, 3], device="cuda"), x + torch.zeros_like(x, device=rank),
        x + x.new_zeros(4, device=device), torch.load(file, map_location=device),
    ]:
        assert placed.is_cpu and placed.equal(x)
    assert x.to(device, torch.half).dtype == torch.half
    for layer in nn.Linear(4, 4, device=device), nn.Linear(4, 4).cuda(), nn.LazyLinear(4).to(rank):
        layer(x)
    nn.parallel.DistributedDataParallel(layer, [rank], rank)(x).sum().backward()

    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    with torch.cuda.device(rank), torch.cuda.stream(torch.cuda.Stream()):
        dist.all_gather_into_tensor(stack := torch.empty(2, 4), x + rank)
    end.record()
    torch.cuda.synchronize()
    assert stack[:, 0].tolist() == [0, 1] and start.elapsed_time(end) > 0
    dist.barrier(device_ids=[rank])
    assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros
"""


def test_the_usual_placements_land_on_the_cpu_and_that_is_said_once(script, launch, capsys):
    assert_clean(launch(script(PLACEMENTS)))
    assert capsys.readouterr().err.count("swapped NCCL for gloo") == 1


def test_nothing_is_said_to_a_script_for_the_cpu(script, launch, capsys):
    assert_clean(launch(script('dist.init_process_group("gloo"); torch.ones(1).to("cpu")')))
    assert "swapped" not in capsys.readouterr().err


def test_both_compilers_still_know_the_patched_functions(script, launch):
    name = script("""
        def padded(x):
            return x.to(torch.float32) + torch.ones(2) + torch.tensor([1.0]) + torch.ones_like(x)

        def placed(x):
            return padded(x).to("cuda") * (2 if torch.cuda.is_available() else 1)

        compiled = torch.compile(placed, backend="aot_eager", fullgraph=True)
        scripted = [torch.jit.script(padded)] if hasattr(torch.jit, "script") else []
        for function in compiled, *scripted:
            assert function(torch.zeros(2)).tolist() == [3, 3]
    """)
    assert_clean(launch(name, 1))


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("torch.ones(1).cuda(99)", {"cpu_swap": False}),
        ("torch.cuda.get_device_properties(0)", {}),
    ],
)
def test_what_is_not_swapped_is_put_down_to_the_missing_gpu(
    script, launch, monkeypatch, line, options
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    finding = only_finding(launch(script(line), **options))

    assert finding.kind == "rank-failed"
    assert "needs a real GPU" in finding.likely[0]
