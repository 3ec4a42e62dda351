import pytest

from tests.helpers import only_finding, sites
from tests.integration.corpus.verdicts import assert_clean

PLACEMENTS = """
    import io, pickle
    from torch import nn
    assert torch.cuda.is_available()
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
        torch.load(io.BytesIO(file.getvalue()), map_location=lambda s, _: s.cuda(rank)),
        x.type(torch.cuda.FloatTensor), x.type("torch.cuda.FloatTensor"), torch.cuda.FloatTensor(x),
        x.to(torch.accelerator.current_accelerator()),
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

    generator = torch.Generator(device="cuda").manual_seed(1)
    assert isinstance(generator, torch.Generator) and not isinstance(x, torch.Generator)
    assert torch.rand(1, generator=generator) == torch.rand(1, generator=torch.manual_seed(1))
"""
QUERIES = """
    def ask():
        cuda, accelerator = torch.cuda, torch.accelerator
        assert cuda.is_available() and accelerator.is_available() and dist.is_nccl_available()
        assert cuda.device_count() == accelerator.device_count() == 2
        assert cuda.current_device() == rank
        assert accelerator.current_accelerator().type == "cuda" and torch.version.cuda
        assert cuda.get_device_capability() >= (8, 0) and cuda.is_bf16_supported()
        assert cuda.mem_get_info()[1] == cuda.get_device_properties(0).total_memory > 0
        assert cuda.memory_stats()["allocated_bytes.all.peak"] == cuda.max_memory_allocated() == 0
        assert cuda.memory_summary() and cuda.default_stream().record_event().query()
        cuda.memory.reset_peak_memory_stats(), cuda.set_rng_state_all(cuda.get_rng_state_all())
        assert dist.get_backend() == dist.get_backend(dist.new_group()) == "nccl"
        assert dist.get_backend(dist.new_group(backend="gloo")) == "gloo"
"""


def test_the_usual_placements_land_on_the_cpu_and_that_is_said_once(script, launch, capsys):
    assert_clean(launch(script(PLACEMENTS)))
    assert capsys.readouterr().err.count("swapped NCCL for gloo") == 1


@pytest.mark.parametrize("folder", ["helpers", "site-packages"])
def test_helpers_and_libraries_are_told_of_gpus_and_torch_is_not(script, launch, folder):
    script(QUERIES, f"{folder}/asking.py")
    name = script(f"""
        sys.path.append("{folder}"); import asking
        dist.init_process_group("nccl")
        asking.ask()
        assert torch.cuda.amp.common.amp_definitely_not_available()
    """)
    assert_clean(launch(name))


def test_a_hang_on_the_gpu_path_is_found(script, launch):
    name = script("""
        dist.init_process_group("nccl")
        if torch.accelerator.current_accelerator().type == "cuda" and rank:
            dist.barrier()
    """)
    assert only_finding(launch(name)).kind == "missing-collective"


def test_a_test_of_a_tensors_device_is_a_changed_path(script, launch):
    name = script("""
        torch.ones(1).is_cuda
        x = torch.ones(1).cuda()
        torch.zeros(1, device=x.device), x.device.type == "meta"
        if x.is_cuda: pass
        if x.device.type == "cuda": pass
        where = x.device
        if where.type != "cpu": pass
        if rank < 0 and x.is_cuda: pass
    """)
    warnings = launch(name).diagnose().warnings
    assert {each.kind for each in warnings} == {"changed-path"}
    assert sorted(site[:2] for each in warnings for site in sites(each)) == [
        ([0, 1], line) for line in (5, 6, 7)
    ]


@pytest.mark.parametrize("offload", [False, True])
def test_fsdp_keeps_what_it_moves_off_the_gpu(script, launch, offload):
    name = script(f"""
        from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel as FSDP
        dist.init_process_group("nccl")
        torch.manual_seed(0)
        weight = (layer := torch.nn.Linear(3, 3)).weight.detach().clone()
        model = FSDP(layer, device_id=rank, cpu_offload=CPUOffload({offload}))
        for _ in range(2):
            model(torch.ones(3)).sum().backward()
            with FSDP.summon_full_params(model, offload_to_cpu=True):
                assert layer.weight.equal(weight)
    """)
    assert_clean(launch(name))


@pytest.mark.parametrize(
    ("mask", "placement", "is_local"),
    [
        (None, None, True),
        ((5, 5), "Replicate()", True),
        ((2, 1, 5, 5), "Replicate()", True),
        ((2, 4, 5, 5), "Shard(1)", True),
        ((2, 4, 5, 5), "Replicate()", False),
    ],
)
def test_attention_is_sharded_by_head(script, launch, mask, placement, is_local):
    name = script(f"""
        from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
        from torch.nn.functional import scaled_dot_product_attention as attend
        mesh = init_device_mesh("cuda", (2,))
        torch.manual_seed(0)
        whole = torch.randn(2, 4, 5, 8, requires_grad=True)
        mask = {mask} and torch.randn({mask})
        (expected := attend(whole, whole, whole, mask)).square().sum().backward()

        mine = lambda tensor: tensor.detach().chunk(2, dim=1)[rank]
        heads = DTensor.from_local(mine(whole), mesh, [Shard(1)]).requires_grad_()
        if mask is not None:
            mask = DTensor.from_local(mask, mesh, [Replicate()]).redistribute(mesh, [{placement}])
        got = attend(heads, heads, heads, mask).redistribute(mesh, [Shard(1)]).to_local()
        got.square().sum().backward()
        torch.testing.assert_close(got, mine(expected))
        grad = heads.grad.redistribute(mesh, [Shard(1)]).to_local()
        torch.testing.assert_close(grad, mine(whole.grad))
    """)
    assert_clean(world := launch(name))
    assert ("made no collective" in world.diagnose().notes[0]) == is_local


def test_spawned_workers_have_the_swap_from_their_first_line(script, launch, capsys):
    name = script("""
        ONE = torch.ones(1).cuda()
        def collate(_):
            return ONE.to(rank) * torch.cuda.is_available()
        if __name__ == "__main__":
            options = {"num_workers": 1, "multiprocessing_context": "spawn"}
            assert list(torch.utils.data.DataLoader([0], collate_fn=collate, **options)) == [1]
    """)
    assert_clean(launch(name, 1))
    assert capsys.readouterr().err.count("swapped NCCL for gloo") == 1


def test_nothing_is_said_to_a_script_for_the_cpu(script, launch, capsys):
    assert_clean(launch(script('dist.init_process_group("gloo"); torch.ones(1).to("cpu")')))
    assert "swapped" not in capsys.readouterr().err


def test_both_compilers_still_know_the_patched_functions(script, launch):
    name = script("""
        def padded(x):
            return x.to(torch.float32) + torch.ones(2) + torch.tensor([1.0]) + torch.ones_like(x)

        def placed(x):
            has_gpu = torch.cuda.is_available() and torch.version.cuda is not None
            return padded(x).to("cuda").cuda().to(x.device) * (1 if has_gpu else 2)

        compiled = torch.compile(placed, backend="aot_eager", fullgraph=True)
        scripted = [torch.jit.script(padded)] if hasattr(torch.jit, "script") else []
        for function in compiled, *scripted:
            assert function(torch.zeros(2)).tolist() == [3, 3]
    """)
    assert_clean(launch(name, 1))


@pytest.mark.parametrize(
    ("line", "options", "whose"),
    [
        ("torch.ones(1).cuda(99)", {"cpu_swap": False}, "running on the CPU"),
        ("torch.cuda.caching_allocator_alloc(8)", {}, "the CPU swap"),
    ],
)
def test_what_is_not_swapped_is_put_down_to_the_missing_gpu(
    script, launch, monkeypatch, line, options, whose
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    finding = only_finding(launch(script(line), **options))

    assert finding.kind == "rank-failed"
    assert "needs a real GPU" in finding.likely[0]
    assert finding.help.startswith(f"this is a limit of {whose}.")


@pytest.mark.parametrize(("backend", "is_a_limit"), [("nccl", True), (None, True), ("gloo", False)])
def test_what_gloo_lacks_is_the_scripts_own_error_if_it_chose_gloo(
    script, launch, backend, is_a_limit
):
    name = script(f"""
        dist.init_process_group({backend!r})
        with dist._coalescing_manager(dist.new_group(), torch.device("cpu")):
            pass
    """)
    assert ("a limit of the CPU swap" in only_finding(launch(name, 1)).help) == is_a_limit
