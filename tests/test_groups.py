"""Making, configuring and sharing groups. Each case starts with no group at all."""

import copy
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import init_device_mesh

import rsccl
from harness.checks import counting, same


def _sum(me, group=None, device=None):
    """The sum of 10 to the power of each member's rank, which shows who took part."""
    tensor = torch.tensor([10**me.rank], device=device or me.device)
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def _backend(me, group=None):
    return (group or dist.group.WORLD)._get_backend(me.device)


def _init_bound(me, backend="rsccl", **how):
    me.init(backend, **how, device_id=me.device if me.device.type == "cuda" else None)


def subgroups_may_overlap_and_be_destroyed(me):
    _init_bound(me)
    low, high = dist.new_group([0, 1]), dist.new_group([2, 1])
    if me.rank != 1:
        same(_sum(me, dist.new_group([0, 2], use_local_synchronization=True)), 101)
    if me.rank <= 1:
        same(_sum(me, low), 11)
    dist.destroy_process_group(low)
    if me.rank >= 1:
        tensor = me.tensor([me.rank])
        dist.broadcast(tensor, 2, high)
        same([tensor, dist.get_backend(high)], [[2], "rsccl"])
    same(_sum(me), 111)


def a_group_splits(me):
    if me.device.type == "cpu" and not hasattr(dist, "set_timeout"):
        pytest.skip("this torch splits only groups that are bound to a GPU")
    _init_bound(me, pg_options=rsccl.Options(shared_memory_bytes=1 << 20))
    same(_sum(me, dist.split_group(split_ranks=[[0, 2], [1]])), [101, 10, 101][me.rank])
    child = dist.split_group(split_ranks=[[1, 2]], timeout=timedelta(seconds=77))
    if me.rank == 0:
        assert not isinstance(child, dist.ProcessGroup)
        return
    same([_sum(me, child), _sum(me, child, "cpu")], [110, 110])
    options = _backend(me, child).options
    same([options._timeout.seconds, options.shared_memory_bytes], [77, 1 << 20])


@pytest.mark.parametrize("case", [subgroups_may_overlap_and_be_destroyed, a_group_splits])
def test_on_three_ranks(ranks, device, case):
    ranks(3, device, None).run(case)


def _mesh_sums(me):
    _init_bound(me)
    mesh = init_device_mesh(me.device.type, (2, 2), mesh_dim_names=("rows", "columns"))
    groups = [mesh.get_group("rows"), mesh.get_group("columns"), mesh._flatten().get_group()]
    with counting() as counts:
        sums = [_sum(me, group) for group in groups]
    return sums, counts["all_reduce"]


def test_a_device_mesh(ranks, device):
    sums = [[101, 11, 1111], [1010, 11, 1111], [101, 1100, 1111], [1010, 1100, 1111]]
    assert ranks(4, device, None).run(_mesh_sums) == [(of_rank, 3) for of_rank in sums]


def a_group_is_made_again_on_the_same_store(me):
    for _ in range(2):
        me.init()
        same(_sum(me), 11)
        dist.destroy_process_group()


def torchs_own_groups_work_alongside(me):
    for default, other in (("rsccl", me.reference), (me.reference, "rsccl")):
        _init_bound(me, default)
        groups = {default: None, other: dist.new_group(backend=other)}
        for name, group in groups.items():
            with counting() as counts:
                same(_sum(me, group), 11)
            same(bool(counts), name == "rsccl")
        dist.destroy_process_group()


def each_device_may_have_its_own_backend(me):
    for backend, ours in (("cpu:gloo,cuda:rsccl", "cuda"), ("cpu:rsccl,cuda:gloo", "cpu")):
        me.init(backend)
        for device in dict.fromkeys(["cpu", me.device.type]):
            with counting() as counts:
                same(_sum(me, device=device), 11)
            same(bool(counts), device == ours)
        dist.all_gather_object(everyone := [None, None], me.rank)
        same(everyone, [0, 1])
        if me.device.type == "cuda":
            dist.barrier()
        dist.destroy_process_group()


def options_reach_the_group(me):
    given = {"high_priority_stream": True, "shared_memory_bytes": 1 << 20}
    me.init(pg_options=rsccl.Options(**given, nccl_config={"max_ctas": 2}))
    options = copy.deepcopy(_backend(me).options)
    same({name: getattr(options, name) for name in given}, given)
    same([options.nccl_config, options._timeout], [{"max_ctas": 2}, me.timeout])
    larger_than_that = torch.ones(1 << 20, device=me.device)
    dist.all_reduce(larger_than_that, async_op=True).wait()
    same(larger_than_that.unique(), [2])


def nccls_options_are_translated(me):
    if not dist.is_nccl_available():
        pytest.skip("this torch has no nccl")
    given = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    given.config.min_ctas, given.config.max_ctas, given.config.net_name = 1, 4, "Socket"
    me.init(pg_options=given)
    options = _backend(me).options
    same(options.high_priority_stream, True)
    same(options.nccl_config, {"min_ctas": 1, "max_ctas": 4, "net_name": "Socket"})
    same(_sum(me), 11)


def bad_options_are_refused(me):
    with pytest.raises(ValueError, match="max_ctaz"):
        rsccl.Options(nccl_config={"max_ctaz": 1})
    with pytest.raises(ValueError, match="shared_memory_bytes"):
        rsccl.Options(shared_memory_bytes=-1)
    me.init()
    with pytest.raises(TypeError, match="pg_options must be"):
        dist.new_group(pg_options={"high_priority_stream": True})
    same(_sum(me), 11)


def collectives_are_numbered(me):
    me.init()
    group = dist.new_group()
    for expected in range(1, 4):
        _sum(me, group)
        same(group._get_sequence_number_for_group(), expected)


def timing_and_completion_hooks_report_each_operation(me):
    me.init()
    group, heard = dist.group.WORLD, []
    group._register_on_completion_hook(heard.append)
    work = dist.all_reduce(me.tensor([1.0]), async_op=True)
    dist.broadcast(me.tensor([1.0]), 0, async_op=True).wait()
    dist.all_reduce(me.tensor([1.0]))
    group._wait_for_pending_works()
    heard.sort(key=lambda info: info.seq)
    same([info.op_type.name for info in heard], ["ALLREDUCE", "BROADCAST", "ALLREDUCE"])
    same([info.seq for info in heard], [1, 2, 3])
    assert all(info.active_duration.total_seconds() > 0 for info in heard), heard
    assert work._get_duration() > 0


def threads_may_race_to_call_one_group(me):
    """Any order is right, since all the calls look alike."""
    me.init()
    tensors = torch.ones(200 if me.device.type == "cpu" else 24, 300, device=me.device)

    def work(index):
        if work := dist.all_reduce(tensors[index], async_op=index % 2 == 0):
            work.wait()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(len(tensors))))
    same(tensors.unique(), [2])


def the_debugging_wrapper_works(me):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        _init_bound(me)
        same([_sum(me), _sum(me, dist.new_group())], [11, 11])
        dist.barrier()
        dist.monitored_barrier()
        sent, got = me.tensor([me.rank]), me.tensor([9])
        batch = [
            dist.P2POp(dist.isend, sent, 1 - me.rank),
            dist.P2POp(dist.irecv, got, 1 - me.rank),
        ]
        for work in dist.batch_isend_irecv(batch[::-1] if me.rank else batch):
            work.wait()
        same(got, [1 - me.rank])
        with pytest.raises(RuntimeError, match=r"(?i)mismatch"):
            dist.all_reduce(torch.ones(1 + me.rank, device=me.device))
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)


@pytest.mark.parametrize(
    "case",
    [
        a_group_is_made_again_on_the_same_store,
        torchs_own_groups_work_alongside,
        each_device_may_have_its_own_backend,
        options_reach_the_group,
        nccls_options_are_translated,
        bad_options_are_refused,
        collectives_are_numbered,
        timing_and_completion_hooks_report_each_operation,
        threads_may_race_to_call_one_group,
        the_debugging_wrapper_works,
    ],
)
def test_on_two_ranks(ranks, device, case):
    ranks(2, device, None).run(case)


def _work_in_threads(me):
    me.init()
    groups = [dist.new_group() for _ in range(3)]

    def work(index):
        for step in range(100):
            dist.all_reduce(tensor := me.tensor([index, step]), group=groups[index])
            sending = dist.isend(tensor, 1 - me.rank, tag=index)
            dist.recv(got := me.tensor([-1, -1]), 1 - me.rank, tag=index)
            sending.wait()
            same(got, [2 * index, 2 * step])

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))


def test_threads_use_groups_in_any_order(ranks):
    """Not on the GPU, where NCCL needs all ranks to launch in one order."""
    ranks(2, backend=None).run(_work_in_threads)


def _bind_device(me):
    _init_bound(me)
    before = _backend(me)._comm_ptr()
    same([dist.group.WORLD.bound_device_id, _sum(me)], [me.device, 11])
    dist.barrier()
    return before != 0 and before == _backend(me)._comm_ptr()


@pytest.mark.gpu
def test_device_id_binds_one_communicator(ranks):
    assert ranks(2, "cuda", None).run(_bind_device) == [True, True]


def _set_timeout(seconds):
    getattr(dist, "set_timeout", c10d._set_pg_timeout)(timedelta(seconds=seconds))


def _sum_with_a_late_rank(me):
    time.sleep(1.0 * me.rank)
    return _sum(me)


def _outlast_the_first_timeout(me):
    me.init()
    _set_timeout(0.3)
    c10d._add_ephemeral_timeout_for_all_pgs(me.timeout)
    sums = [_sum_with_a_late_rank(me)]
    _set_timeout(60)
    return [*sums, _sum_with_a_late_rank(me)]


def test_a_timeout_can_be_lengthened(ranks, device):
    assert ranks(2, device, None).run(_outlast_the_first_timeout) == [[11, 11]] * 2


def _time_out_early(me):
    _set_timeout(0.2)
    work = dist.all_reduce(me.tensor([1]), async_op=True)
    with pytest.raises(dist.DistBackendError, match="rank 1"):
        work.wait()
    with pytest.raises(RuntimeError, match="rank 1"):
        work.get_future().wait()
    return work.is_completed(), str(work.exception()), _backend(me).get_error().name


def test_a_timeout_can_be_shortened(launch):
    ((completed, exception, status),) = launch(2, timeout=600).run(_time_out_early, on=[0])
    assert (completed, status) == (True, "TIMEOUT")
    assert "rank 1" in exception
