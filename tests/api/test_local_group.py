"""rsccl.LocalGroup. With one GPU, a transfer runs from that device to itself, past the shortcut."""

import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rsccl
from harness.checks import same
from rsccl import _local

with_and_without_nccl = pytest.mark.parametrize("has_nccl", [True, False])


@pytest.fixture
def process(ranks):
    return ranks(1, "cuda", None, env={"NCCL_SOCKET_IFNAME": "lo"})


def make_group(has_nccl):
    with mock.patch.object(_local, "_has_nccl", lambda: has_nccl):
        return rsccl.LocalGroup(range(min(2, torch.cuda.device_count())))


def move(group, array, ready=None):
    """From the first device to the last."""
    source, target = group.devices[0], group.devices[-1]
    if source != target:
        return group.transfer(array, target, ready=ready)
    return group._copy(array, ready, group._streams[source], group._streams[source])


def stall():
    torch.cuda._sleep(400_000_000)


def transfers(me, has_nccl):
    with make_group(has_nccl) as group:
        source = torch.zeros(2, 1000, device="cuda:0")
        stall()
        same(move(group, source.fill_(1).T).wait(), torch.ones(1000, 2))
        assert group.transfer(source, 0).array is source

        with torch.cuda.stream(torch.cuda.Stream()):
            stall()
            source.fill_(2)
            ready = torch.cuda.current_stream().record_event()
        before = torch.cuda.current_device(), torch.cuda.current_stream()
        moved = move(group, source, ready)
        assert not moved.ready.query(), "the call waited, or the copy did not"
        assert before == (torch.cuda.current_device(), torch.cuda.current_stream())
        address = source.data_ptr()
        del source
        assert torch.empty(2, 1000, device="cuda:0").data_ptr() != address, "reused too early"
        same(moved.wait(), torch.full((2, 1000), 2.0))
        assert moved.array.device == group.devices[-1]
    with pytest.raises(RuntimeError, match="closed"):
        group.transfer(moved.array, 0)


@pytest.mark.gpu
@with_and_without_nccl
def test_transfers(process, has_nccl):
    process.run(transfers, has_nccl, timeout=40)


def cupy_arrays(me):
    cupy = pytest.importorskip("cupy")
    with make_group(True) as group, cupy.cuda.Stream(non_blocking=True) as stream:
        same(move(group, cupy.asarray([1, 2])).wait().tolist(), [1, 2])
        source = cupy.asarray([3, 4])
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            stall()
        alive, moved = weakref.ref(source), move(group, source, stream.record())
        del source
        assert alive() is not None and not moved.ready.query()
        assert isinstance(moved.array, cupy.ndarray)
        same(moved.wait().tolist(), [3, 4])
        deadline = time.monotonic() + 5
        while alive() is not None:
            assert time.monotonic() < deadline, "the source outlived its transfer"
            time.sleep(0.01)

        arrays = []
        for device in group.devices:
            with cupy.cuda.Device(device.index):
                arrays.append(cupy.asarray([1.0, 2.0]))
        group.all_reduce(arrays)
        same([array.tolist() for array in arrays], [[len(arrays), 2 * len(arrays)]] * len(arrays))


@pytest.mark.gpu
def test_cupy_arrays(process):
    process.run(cupy_arrays, timeout=40)


def collectives(me, has_nccl):
    with make_group(has_nccl) as group:
        size = len(group.devices)

        def arrays(dtype):
            return [torch.tensor([1, 9, 2], dtype=dtype, device=d) + d.index for d in group.devices]

        for dtype in (torch.float32, torch.int16):
            summed, largest, spread = arrays(dtype), arrays(dtype), arrays(dtype)
            group.all_reduce([array[::2] for array in summed])
            group.all_reduce(largest, dist.ReduceOp.MAX)
            group.broadcast(spread, size - 1)
            total = [[1, 2], [3, 5]][size - 1]
            same(summed, [[total[0], 9 + rank, total[1]] for rank in range(size)])
            same(largest + spread, [[size, 8 + size, 1 + size]] * (2 * size))
        with pytest.raises(ValueError, match="one array on each"):
            group.all_reduce([*summed, summed[0]])


@pytest.mark.gpu
@with_and_without_nccl
def test_collectives(process, has_nccl):
    process.run(collectives, has_nccl, timeout=40)


@pytest.mark.parametrize(
    ("op", "dtype", "values", "expected"),
    [
        ("SUM", torch.bfloat16, [256, 1, 1], 258),
        ("SUM", torch.bool, [True, True], True),
        ("AVG", torch.float16, [60000, 60000], 60000),
        ("AVG", torch.int8, [-100, -101], -100),
        ("MAX", torch.float32, [1, float("nan")], float("nan")),
        ("BXOR", torch.int32, [6, 3], 5),
    ],
)
def test_the_reductions_that_nccl_is_not_asked_for(op, dtype, values, expected):
    tensors = list(torch.tensor(values, dtype=dtype))
    same(_local._reduction(tensors, getattr(dist.ReduceOp, op)).to(dtype), expected)


@pytest.mark.parametrize("devices", [[], ["cpu"], [99], ["cuda"]])
def test_bad_devices_are_refused(devices):
    with pytest.raises(ValueError, match=r"distinct devices|is not one of"):
        rsccl.LocalGroup(devices)
