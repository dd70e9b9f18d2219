"""How a Communicator comes to be, divides and ends."""

import os
import socket
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import destroy_process_group

import rsccl
from harness.checks import same


def total(comm, value):
    x = torch.tensor([value])
    comm.all_reduce(x)
    return x.item()


def behind_an_rsccl_group(me):
    comm = rsccl.Communicator.of()
    assert comm is rsccl.Communicator.of(dist.group.WORLD)
    assert comm._backend is dist.group.WORLD._get_backend(torch.device("cpu"))
    with pytest.raises(ValueError, match="own options"):
        rsccl.Communicator.of(options=rsccl.Options())
    with comm:
        same(total(comm, 1), 2)
    with pytest.raises(RuntimeError, match="closed"):
        total(comm, 1)
    dist.barrier()
    same(total(rsccl.Communicator.of(), 1), 2)


def test_closing_leaves_an_rsccl_group_usable(ranks):
    ranks(2).run(behind_an_rsccl_group)


def with_a_group(me, backend):
    me.init(backend)
    world, pair = rsccl.Communicator.of(), dist.new_group([0, 2])
    if me.rank == 1:
        with pytest.raises(ValueError, match="that this rank is in"):
            rsccl.Communicator.of(pair)
    else:
        comm = rsccl.Communicator.of(pair)
        assert rsccl.Communicator.of(pair) is comm
        same((comm.global_ranks, comm.global_rank(1), comm.group_rank(2)), ((0, 2), 2, 1))
        same(total(comm, me.rank), 2)
        destroy_process_group(pair)
        assert comm.closed and not world.closed
        with pytest.raises(ValueError, match="destroyed"):
            rsccl.Communicator.of(pair)
    same(total(world, me.rank), 3)
    if backend == "rsccl":
        dist.group.WORLD._enable_collectives_timing()
        assert world.barrier() is None
    same(world._backend.options._timeout, me.timeout)
    destroy_process_group()
    assert world.closed


@pytest.mark.parametrize("backend", ["gloo", "rsccl"])
def test_a_groups_communicator_goes_with_the_group(ranks, backend):
    ranks(3, backend=None).run(with_a_group, backend)


def without_a_group(me, maker, *where):
    options = rsccl.Options(shared_memory_bytes=0)
    if maker == "from_store":
        where = [dist.FileStore(*where, me.size)]
    make = getattr(rsccl.Communicator, maker)
    with make(*where, me.rank, me.size, timeout=me.timeout, options=options) as comm:
        same(total(comm, me.rank), 3)
        same(comm._backend.options.shared_memory_bytes, 0)
    assert not dist.is_initialized()


def new_id(me):
    return rsccl.Communicator.unique_id()


def test_ranks_meet_without_a_process_group(ranks, tmp_path):
    three = ranks(3, backend=None)
    three.run(without_a_group, "from_store", str(tmp_path / "store"))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    three.run(without_a_group, "from_address", "127.0.0.1", port)
    ids = [three.run(new_id, on=[2])[0] for _ in range(2)]
    assert ids[0] != ids[1] and b" 127.0.0.1 " in ids[0]
    for id in ids:
        three.run(without_a_group, "from_unique_id", id)


def bad_meetings(me):
    with pytest.raises(ValueError, match="did not come from"):
        rsccl.Communicator.from_unique_id(os.urandom(128), 0, 2)
    with pytest.raises(ValueError, match="of 2 has no rank 2"):
        rsccl.Communicator.from_store(dist.HashStore(), 2, 2)
    with pytest.raises(dist.DistError, match="rank 1"):
        rsccl.Communicator.from_store(dist.HashStore(), 0, 2, timeout=timedelta(seconds=0.2))


def test_bad_meetings_name_the_cause(ranks):
    ranks(3, backend=None).run(bad_meetings, on=[0])


def subgroups(me):
    me.init()
    world = rsccl.Communicator.of()
    with world.split([[2, 0], [1]]) as part:
        same((part.rank, part.global_ranks), [(1, (2, 0)), (0, (1,)), (0, (2, 0))][me.rank])
        same(total(part, me.rank + 1), [4, 2, 4][me.rank])
        with part.subgroup(range(part.size)[::-1]) as inner:
            same(inner.global_ranks, part.global_ranks[::-1])
    if me.rank > 0:
        twins = [world.subgroup([1, 2]) for _ in range(2)]
        same([total(twin, me.rank) for twin in twins], [3, 3])
    same(world.split([[0]]) is None, me.rank > 0)
    with pytest.raises(ValueError, match="twice"):
        world.split([[0, 1], [1, 2]])
    with pytest.raises(ValueError, match="no rank 3"):
        world.subgroup([0, 3])

    x = torch.tensor([me.rank])
    world.transfer(x, 2, 0, async_op=True).wait()
    same(x, [[2], [1], [2]][me.rank])


def test_subgroups(ranks):
    ranks(3, backend=None).run(subgroups)
