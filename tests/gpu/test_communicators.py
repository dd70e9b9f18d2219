"""What libraries ask of the backend object: its NCCL communicator and its memory."""

import ctypes
import os
import time

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.gpu

NCCL_FLOAT32, NCCL_SUM = 7, 0


def backend(me):
    return dist.group.WORLD._get_backend(me.device)


def _reduce_from_outside(me):
    tensor, comm = me.tensor([me.rank + 1.0]), backend(me)._comm_ptr()
    address, pointer = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_void_p
    status = ctypes.CDLL("libnccl.so.2").ncclAllReduce(
        address, address, ctypes.c_size_t(1), NCCL_FLOAT32, NCCL_SUM, pointer(comm), pointer(0)
    )
    dist.all_reduce(tensor)
    return status, tensor.item(), comm == backend(me)._comm_ptr()


def test_an_outside_caller_can_use_the_communicator(ranks):
    assert ranks(2, "cuda").run(_reduce_from_outside) == [(0, 6, True)] * 2


def _reduce_in_a_registered_pool(me):
    pool = torch.cuda.MemPool(backend(me).mem_allocator)
    with torch.cuda.use_mem_pool(pool):
        tensor = torch.full((1 << 20,), me.rank + 1.0, device="cuda")
    backend(me).register_mem_pool(pool)
    dist.all_reduce(tensor)
    torch.cuda.synchronize()
    backend(me).deregister_mem_pool(pool)
    dist.all_reduce(tensor)
    seen = set(tensor.tolist()), len(pool.snapshot())
    del tensor, pool
    torch.cuda.empty_cache()
    return seen


def test_a_pool_on_the_backends_allocator_can_be_registered(ranks):
    assert ranks(2, "cuda").run(_reduce_in_a_registered_pool) == [({6}, 1)] * 2


def _threads_after_groups(me):
    counts = []
    for _ in range(3):
        group = dist.new_group()
        dist.all_reduce(me.tensor([1.0]), group=group)
        dist.destroy_process_group(group)
        time.sleep(0.1)
        counts.append((len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))))
    return counts


def test_a_destroyed_group_gives_back_its_threads_and_descriptors(ranks):
    for first, *_, last in ranks(2, "cuda").run(_threads_after_groups):
        assert last[0] <= first[0] and last[1] <= first[1], (first, last)
