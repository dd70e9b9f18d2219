"""What programs that were written for torch's nccl count on."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rsccl
from harness.checks import same
from rsccl import _native

pytestmark = pytest.mark.gpu

MIB = 1 << 20


@contextlib.contextmanager
def new_group(me, options=None, **variables):
    with mock.patch.dict(os.environ, variables):
        group = dist.new_group(pg_options=options, timeout=me.timeout)
    yield group, group._get_backend(me.device)
    torch.cuda.synchronize()
    dist.destroy_process_group(group)


def let_the_other_go_on(me):
    """It meets on the CPU, and waits for no GPU."""
    dist.all_reduce(torch.zeros(1), group=me.group("rsccl"))


def _connect_in_a_barrier(me):
    with new_group(me) as (group, backend):
        dist.barrier(group, device_ids=[me.device.index])
        same(backend._gpu(), me.device.index)
        # A group that is not connected would hold rank 0 here, waiting for rank 1.
        if me.rank == 0:
            backend._comm_ptr()
        let_the_other_go_on(me)
        dist.all_reduce(total := me.tensor([1]), group=group)
        return total.item()


def test_a_barrier_that_names_a_gpu_connects(ranks):
    assert ranks(2, "cuda").run(_connect_in_a_barrier) == [2, 2]


def _name_a_gpu_on_one_rank(me, rank):
    with new_group(me) as (group, backend):
        dist.barrier(group, device_ids=[me.device.index] if me.rank == rank else None)
        let_the_other_go_on(me)
        same(backend._gpu() == me.device.index, False)
        dist.all_reduce(total := me.tensor([1]), group=group)
        return total.item()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_barrier_does_not_connect_unless_all_ranks_name_a_gpu(ranks, rank):
    assert ranks(2, "cuda").run(_name_a_gpu_on_one_rank, rank) == [2, 2]


def _fill_strided_views_late(me):
    # No other test copies complex128, so its kernel has yet to be loaded.
    dtypes = [torch.float32, torch.complex128]
    wholes = [me.tensor([[-1, -1]] * 3, dtype) for dtype in dtypes]
    parts = [me.tensor([1, 2, 3], dtype) for dtype in dtypes]
    # Connecting does wait for the peer.
    (dist.recv, dist.send)[me.rank](me.tensor([0]), 1 - me.rank)
    torch.cuda.synchronize()
    works = [dist.irecv(whole[:, 0], 1) for whole in wholes] if me.rank == 0 else []
    let_the_other_go_on(me)
    if me.rank == 1:
        works = [dist.isend(part, 0) for part in parts]
    torch.cuda.synchronize()
    for whole in wholes if me.rank == 0 else []:
        same(whole, [[1, -1], [2, -1], [3, -1]])
    for work in works:
        work.wait()

    dist.all_reduce(me.tensor([0.0]))
    torch.cuda.synchronize()
    if me.rank == 1:
        let_the_other_go_on(me)
    work = dist.all_reduce(parts[0][::2], async_op=True)
    if me.rank == 0:
        let_the_other_go_on(me)
    work.wait()
    same(parts[0], [2, 2, 6])


def test_a_call_with_a_strided_output_does_not_wait_for_a_late_peer(ranks):
    ranks(2, "cuda").run(_fill_strided_views_late)


def _register_windows(me):
    backend = dist.group.WORLD._get_backend(me.device)
    pool = torch.cuda.MemPool(backend.mem_allocator)
    with torch.cuda.use_mem_pool(pool):
        tensors = [torch.empty(n * MIB, dtype=torch.uint8, device="cuda") for n in (12, 40, 16, 12)]
    with mock.patch.object(_native.Backend, "_register_memory") as register:
        backend.register_mem_pool(pool, symm=True)
    registered = [call.args[1] for call in register.call_args_list]
    same(registered, [tensor.data_ptr() for tensor in tensors])
    del tensors, pool
    torch.cuda.empty_cache()


def test_windows_are_registered_in_the_order_of_allocation(ranks):
    ranks(2, "cuda").run(_register_windows)


def _allocate_from_the_group(me):
    register, ranges = _native.Backend._register_memory, []

    def record(backend, device, start, size, symmetric):
        ranges.append(range(start, start + size))
        register(backend, device, start, size, symmetric)

    with (
        new_group(me) as (group, backend),
        mock.patch.object(_native.Backend, "_register_memory", record),
    ):
        assert backend.supports_tensor_alloc(me.device)
        for _ in range(2):
            tensor = backend.allocate_tensor(1000, dtype=torch.float16, device=me.device).fill_(1)
            dist.all_reduce(tensor, group=group)
            same(tensor, [2] * 1000)
        assert len(ranges) == 1 and tensor.data_ptr() in ranges[0], ranges
    same(tensor, [2] * 1000)


def test_the_backend_allocates_registered_tensors(ranks):
    ranks(2, "cuda").run(_allocate_from_the_group)


def _priorities(me):
    found = []
    for value in "01":
        with new_group(me, TORCH_NCCL_HIGH_PRIORITY=value) as (group, _):
            dist.all_reduce(me.tensor([1]), group=group)
            found.append(rsccl.Communicator.of(group).stream.priority)
    return found


def test_the_variable_for_priority_reaches_the_stream(ranks):
    for usual, high in ranks(2, "cuda").run(_priorities):
        assert high < usual


def _configure(me):
    with new_group(me, rsccl.Options(nccl_config={"comm_name": "ours", "max_ctas": 2})) as (it, _):
        dist.all_reduce(total := me.tensor([1]), group=it)
        return total.item()


def test_nccl_accepts_the_layout_of_its_config(ranks):
    assert ranks(2, "cuda").run(_configure) == [2, 2]


def _pass_a_nan(me):
    nan = float("nan")
    for dtype in (torch.float32, torch.bfloat16, torch.float8_e4m3fn):
        # What is only written may hold anything.
        output = me.tensor([nan]).to(dtype)
        dist.all_gather_into_tensor(output, me.tensor([1.0]).to(dtype))
        same(output.float(), [1])
    with pytest.raises(RuntimeError, match=r"(?i)assert|unhandled cuda error"):
        dist.all_reduce(me.tensor([1.0, nan]))
        torch.cuda.synchronize()


def test_a_nan_fails_the_rank_that_made_it(launch):
    env = {"TORCH_NCCL_NAN_CHECK": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
    launch(1, "cuda", env=env).run(_pass_a_nan)
