"""rsccl.nccl's handles, used as an outside library would: through ctypes."""

import ctypes
import gc
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

import rsccl
from harness.checks import same

HAS_REGISTRY = hasattr(torch._C._distributed_c10d, "_register_external_nccl_comm")
needs_registry = pytest.mark.skipif(not HAS_REGISTRY, reason="needs torch's registry (2.16)")


def sum_of_ranks(me, comm):
    x, pointer = me.tensor([me.rank + 1.0]), ctypes.c_void_p
    data, stream = pointer(x.data_ptr()), pointer(torch.cuda.current_stream().cuda_stream)
    all_reduce = ctypes.CDLL("libnccl.so.2").ncclAllReduce
    same(all_reduce(data, data, ctypes.c_size_t(1), 7, 0, pointer(comm), stream), 0)
    return x.item()


def borrowed(me):
    me.init()
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    comm = backend._comm_ptr()
    same(sum_of_ranks(me, comm), 3)
    dist.all_reduce(me.tensor([1.0]))
    with rsccl.nccl.handle() as handle:
        assert handle is rsccl.nccl.handle() and not handle.is_owned
        same((handle.ptr, backend._comm_ptr(), handle.device), (comm, comm, me.device))
        with pytest.raises(ValueError, match="borrowed"):
            rsccl.nccl.destroy(handle)
    with pytest.raises(RuntimeError, match="closed"):
        _ = handle.ptr

    again, fresh = rsccl.nccl.handle(), rsccl.nccl.handle(fresh=True)
    assert fresh.is_owned and fresh.ptr != comm
    same(sum_of_ranks(me, fresh.ptr), 3)
    rsccl.nccl.close_all()
    assert fresh.closed and not again.closed
    same(sum_of_ranks(me, again.ptr), 3)
    dist.destroy_process_group()
    assert again.closed


@pytest.mark.gpu
def test_an_rsccl_group_lends_its_communicator(nccl_ranks):
    nccl_ranks.run(borrowed, timeout=40)


def of_another_backend(me, backend):
    me.init(backend)
    if backend == "nccl":
        dist.all_reduce(me.tensor([1.0]))
    handle = rsccl.nccl.handle()
    assert handle is rsccl.nccl.handle()
    same((handle.is_owned, handle.rank, handle.size), (backend == "gloo", me.rank, 2))
    same(sum_of_ranks(me, handle.ptr), 3)
    dist.destroy_process_group()
    assert handle.closed
    handle.close()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_any_group_has_a_handle(nccl_ranks, backend):
    nccl_ranks.run(of_another_backend, backend, timeout=40)


def new_id(me):
    return rsccl.nccl.unique_id()


def by_id(me, id):
    with pytest.raises(ValueError, match="128 bytes, not 5"):
        rsccl.nccl.create(id[:5], 0, 2)
    handle = rsccl.nccl.create(id, me.rank, 2)
    same(sum_of_ranks(me, handle.ptr), 3)
    for _ in range(2):
        rsccl.nccl.destroy(handle)
    assert handle.closed


@pytest.mark.gpu
def test_create_and_destroy(nccl_ranks):
    nccl_ranks.run(by_id, *nccl_ranks.run(new_id, on=[1]), timeout=40)


def alone(me):
    with pytest.raises(dist.DistBackendError, match="timed out"):
        rsccl.nccl.create(rsccl.nccl.unique_id(), 0, 2, timeout=timedelta(seconds=0.5))


@pytest.mark.gpu
def test_create_gives_up_on_a_rank_that_never_comes(launch):
    launch(1, "cuda", None, env={"NCCL_SOCKET_IFNAME": "lo"}).run(alone, timeout=40)


def registrations(me):
    """The registry only stores the address, so this needs no GPU."""
    handle = rsccl.nccl.Handle(lambda: 4096, 0, 1, 0)
    if not HAS_REGISTRY:
        with pytest.raises(NotImplementedError, match=r"torch 2\.16 has one"):
            handle.register("name")
        return
    alive = weakref.ref(handle)
    with handle.register("name") as registration:
        del handle
        gc.collect()
        assert alive() is not None
    registration.unregister()
    assert alive() is None

    handle = rsccl.nccl.Handle(lambda: 4096, 0, 1, 0)
    registration = handle.register("name")
    handle.close()
    assert not registration._active
    with pytest.raises(RuntimeError, match="closed"):
        handle.register("name")


def test_a_registration_holds_its_handle_and_ends_with_it(ranks):
    ranks(2).run(registrations, on=[0])


def read_neighbour(me, group):
    mine = symm_mem.empty(256, device=me.device).fill_(me.rank)
    memory = symm_mem.rendezvous(mine, group)
    torch.cuda.synchronize()
    dist.barrier(group)
    same(memory.get_buffer(1 - me.rank, (1,), mine.dtype), [1 - me.rank])
    dist.barrier(group)


def nccl_flavour(me, source):
    same(symm_mem.get_backend(me.device), "NCCL")
    if source == "handle":
        me.init("gloo")
        with rsccl.nccl.handle().register(dist.group.WORLD.group_name):
            return read_neighbour(me, dist.group.WORLD)
    me.init(device_id=me.device)
    read_neighbour(me, dist.group.WORLD)
    child = dist.split_group(split_ranks=[[0, 1]])
    read_neighbour(me, child)
    dist.destroy_process_group(child)


@pytest.mark.gpu
@needs_registry
@pytest.mark.parametrize("source", ["group", "handle"])
def test_the_nccl_flavour_of_symmetric_memory(symmetric_ranks, peer_memory_nccl, source):
    symmetric_ranks("NCCL", **peer_memory_nccl).run(nccl_flavour, source)
