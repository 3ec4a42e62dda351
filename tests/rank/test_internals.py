"""Each private PyTorch name that ddpkit leans on, so that a release that changes one fails here."""

import inspect

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from ddpkit.rank import internals, ops


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch.autograd.graph, internals.BACKWARD_FRAME),
        (DistributedDataParallel, internals.BUFFER_SYNC_FRAME),
        (DistributedDataParallel, internals.BUCKET_REBUILD_FRAME),
        (DistributedDataParallel, "_post_forward"),
        (DistributedDataParallel, "_remove_autograd_hooks"),
        (DistributedDataParallel, "_build_params_for_reducer"),
        (DistributedDataParallel, "_build_debug_param_to_name_mapping"),
        (DistributedDataParallel, "_ddp_init_helper"),
        (dist, "_register_comm_hook"),
        (dist.Reducer, "_set_static_graph"),
        (dist.Reducer, "_reset_state"),
        (dist.Reducer, "_set_forward_pass_work_handle"),
        (dist.Work, "_source_rank"),
        (dist.ProcessGroup, "_start_coalescing"),
        (dist.ProcessGroup, "_end_coalescing"),
        (distributed_c10d._world, "group_count"),
        (distributed_c10d._world, "pg_map"),
        (distributed_c10d._world, "pg_coalesce_state"),
        (torch.autograd.Variable._execution_engine, "queue_callback"),
        (torch._dynamo.trace_rules, "add"),
        (DistributedDataParallel, "_passing_sync_batchnorm_handle"),
        (torch._C, "_dispatch_has_kernel_for_dispatch_key"),
        (torch._dynamo.variables.torch, "constant_fold_functions"),
        (torch.jit._builtins, "_register_builtin"),
        (torch.nn.parameter.UninitializedTensorMixin, "_allowed_methods"),
        (torch.utils._device, "_device_constructors"),
        (torch.utils._device, "DeviceContext"),
    ],
)
def test_the_name_exists(owner, name):
    assert hasattr(owner, name)


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        ("_new_group_with_tag", {"ranks", "timeout", "use_local_synchronization"}),
        ("_new_process_group_helper", {"group_name", "timeout"}),
    ],
)
def test_wrapped_functions_keep_their_parameters(function, parameters):
    assert parameters <= inspect.signature(getattr(distributed_c10d, function)).parameters.keys()


@pytest.mark.parametrize(
    "flag",
    [
        "_has_rebuilt_buckets",
        "_static_graph_delay_allreduce_enqueued",
        "require_forward_param_sync",
    ],
)
def test_ddp_still_has_the_flags_that_cancel_resets(flag):
    assert f"self.{flag} = " in inspect.getsource(DistributedDataParallel)


def test_sync_batch_norm_still_asks_for_the_name_of_the_custom_device():
    assert "_get_privateuse1_backend_name" in torch.nn.SyncBatchNorm.forward.__code__.co_names


def test_every_op_that_ddpkit_names_is_in_the_dispatcher():
    assert ops._KNOWN.keys() <= ops.all_ops().keys()


def test_outside_backward_there_is_no_graph_task():
    assert (internals.graph_task_id(), internals.autograd_node()) == (-1, None)
