"""The library that stands in for NCCL, on a GPU, against torch's arithmetic in one process."""

import ctypes
import os
import re
import signal
import time
from ctypes import byref, c_int, c_int64, c_void_p

import pytest
import torch
import torch.distributed as dist

import rsccl.nccl
from harness.commands import ROOT, python
from harness.rank import take_first_gpu

pytestmark = pytest.mark.gpu

TYPES = {torch.int8: 0, torch.int64: 4, torch.float32: 7, torch.bfloat16: 9}
TYPES[torch.float8_e4m3fn] = 10
SUM, MAX, AVG = 0, 2, 4
INVALID_USAGE, REMOTE_ERROR = 5, 6
ON_DEVICE, ON_HOST = 0, 1
FLOAT, COUNT = TYPES[torch.float32], 1001


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


class Library:
    """`library.AllReduce(...)` calls `ncclAllReduce`, with a tensor's address in its place."""

    def __init__(self, path=None):
        self.raw = ctypes.CDLL(path or rsccl.nccl.library_path())
        self.raw.ncclGetLastError.restype = ctypes.c_char_p

    def __getattr__(self, name):
        def call(*arguments):
            numbers = [it.data_ptr() if torch.is_tensor(it) else it for it in arguments]
            words = [c_int64(it) if isinstance(it, int) else it for it in numbers]
            if code := getattr(self.raw, f"nccl{name}")(*words):
                raise RuntimeError(f"{code}: {self.raw.ncclGetLastError(None).decode()}")

        return call

    def unique_id(self):
        self.GetUniqueId(byref(made := UniqueId()))
        return bytes(made)

    def join(self, unique_id, rank, size):
        self.CommInitRank(
            byref(comm := c_void_p()), size, UniqueId.from_buffer_copy(unique_id), rank
        )
        return comm


def connect(me):
    library = Library()
    dist.broadcast_object_list(ids := [library.unique_id()], device=torch.device("cpu"))
    return library, library.join(ids[0], me.rank, me.size)


def stream():
    return torch.cuda.current_stream().cuda_stream


def data(rank, count=COUNT, dtype=torch.float32):
    """Sums of the floats are exact, and those of int8 wrap."""
    top = 4 if dtype.is_floating_point else 128
    return torch.randint(-top, top, (count,), generator=torch.Generator().manual_seed(rank)).to(
        dtype
    )


def run(call, in_graph):
    if not in_graph:
        return call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    graph.replay()
    torch.cuda.synchronize()


@pytest.fixture(params=["over NCCL", "sharing the GPU"])
def pair(request, ranks, shared_gpu):
    return ranks(2, "cuda") if request.param == "over NCCL" else shared_gpu(2)


def _moves(me, in_graph):
    nccl, comm = me.cached("library", lambda: connect(me))
    rank, other = me.rank, 1 - me.rank
    halves = [data(each, 2 * COUNT).view(2, COUNT) for each in range(2)]
    given, total = halves[rank].cuda(), sum(halves)
    firsts, own_parts = (torch.stack([it[part] for it in halves]) for part in (0, rank))
    cases = {
        "AllReduce": ((SUM,), total[0]),
        "Reduce": ((SUM, 1), total[0] if rank == 1 else None),
        "ReduceScatter": ((MAX,), own_parts.amax(0)),
        "Broadcast": ((1,), halves[1][0]),
        "AllGather": ((), firsts),
        "AlltoAll": ((), own_parts),
        "Gather": ((1,), firsts if rank == 1 else None),
        "Scatter": ((1,), halves[1][rank]),
    }
    outputs = {name: torch.zeros_like(given) for name in [*cases, "Recv"]}

    def calls():
        for name, (more, expected) in cases.items():
            output = None if expected is None else outputs[name]
            getattr(nccl, name)(given, output, COUNT, FLOAT, *more, comm, stream())
        nccl.GroupStart()
        nccl.Send(given, COUNT, FLOAT, other, comm, stream())
        nccl.Recv(outputs["Recv"], COUNT, FLOAT, other, comm, stream())
        nccl.GroupEnd()

    run(calls, in_graph)
    for name, (_, expected) in {**cases, "Recv": ((), halves[other][0])}.items():
        if expected is not None:
            assert outputs[name].flatten()[: expected.numel()].cpu().equal(expected.flatten()), name
    assert given.cpu().equal(halves[rank])


def _scaled_sums(me, in_graph):
    nccl, comm = me.cached("library", lambda: connect(me))
    for dtype, code in TYPES.items():
        wide = torch.float32 if dtype.is_floating_point else dtype
        first, second = (data(rank, dtype=dtype).to(wide) for rank in range(2))
        factor, ops = torch.tensor([-2, 1][me.rank]).to(dtype), [c_int(), c_int()]
        on_device = factor.cuda()
        nccl.RedOpCreatePreMulSum(byref(ops[0]), factor, code, ON_HOST, comm)
        nccl.RedOpCreatePreMulSum(byref(ops[1]), on_device, code, ON_DEVICE, comm)
        average = (first + second).div(
            2, rounding_mode=None if dtype.is_floating_point else "trunc"
        )
        for op, expected in [(AVG, average), *((op, second - 2 * first) for op in ops)]:
            tensor = data(me.rank, dtype=dtype).cuda()
            arguments = tensor, tensor, COUNT, code, op, comm
            run(lambda arguments=arguments: nccl.AllReduce(*arguments, stream()), in_graph)
            assert tensor.cpu().to(wide).equal(expected.to(wide)), (dtype, op)
        for op in ops:
            nccl.RedOpDestroy(op, comm)


@pytest.mark.parametrize("check", [_moves, _scaled_sums])
def test_values_eagerly_and_in_a_graph(pair, check):
    for in_graph in (False, True):
        pair.run(check, in_graph)


def _two_streams(me):
    nccl, comm = me.cached("library", lambda: connect(me))
    streams = [torch.cuda.Stream() for _ in range(2)]
    tensors = [torch.zeros(COUNT, device="cuda") for _ in streams]
    torch.cuda.synchronize()
    nccl.GroupStart()
    for each, tensor, delay in zip(streams, tensors, [0, 10**8], strict=True):
        with torch.cuda.stream(each):
            torch.cuda._sleep(delay)
            nccl.AllReduce(tensor.fill_(me.rank + 1), tensor, COUNT, FLOAT, SUM, comm, stream())
    nccl.GroupEnd()
    with torch.cuda.stream(streams[1]):
        return torch.cat(tensors).unique().tolist()


def test_a_group_comes_after_and_before_all_its_streams(pair):
    assert pair.run(_two_streams) == [[3]] * 2


def sum_of_ranks(nccl, comm, rank):
    tensor = torch.full((COUNT,), rank + 1.0, device="cuda")
    nccl.AllReduce(tensor, tensor, COUNT, FLOAT, SUM, comm, stream())
    return tensor.unique().item()


def _split_register_and_suspend(me):
    nccl, parent = me.cached("library", lambda: connect(me))
    comm, rank, memory, handle = c_void_p(), c_int(), c_void_p(), c_void_p()
    nccl.CommSplit(parent, 0, -me.rank, byref(comm), None)
    nccl.CommUserRank(comm, byref(rank))
    nccl.MemAlloc(byref(memory), 4096)
    nccl.CommRegister(comm, memory, 4096, byref(handle))
    sums = [sum_of_ranks(nccl, comm, me.rank)]
    nccl.CommDeregister(comm, handle)
    nccl.MemFree(memory)
    nccl.CommSuspend(comm, 1)
    with pytest.raises(RuntimeError, match="suspended"):
        sum_of_ranks(nccl, comm, me.rank)
    nccl.CommResume(comm)
    sums.append(sum_of_ranks(nccl, comm, me.rank))
    nccl.CommDestroy(comm)
    return rank.value, sums


def test_split_registration_and_suspension(pair):
    assert pair.run(_split_register_and_suspend) == [(1, [3, 3]), (0, [3, 3])]


def _new_id(me, path):
    return Library(path).unique_id()


def _be_refused(me, paths, unique_id):
    with pytest.raises(RuntimeError) as raised:
        Library(paths[me.rank]).join(unique_id, me.rank, me.size)
    return str(raised.value)


def test_a_peer_that_runs_the_real_nccl_fails_and_is_named(ranks):
    two, paths = ranks(2, "cuda"), [None, "libnccl.so.2"]
    [unique_id] = two.run(_new_id, None, on=[0])
    ours, _ = two.run(_be_refused, paths, unique_id, timeout=20)
    assert re.match(rf"{INVALID_USAGE}: rsccl: rank 1 at \S+ runs the real NCCL", ours)


def _warm_up(me):
    take_first_gpu(me)
    sum_of_ranks(*me.cached("library", lambda: connect(me)), me.rank)


def _outlive(me, victim):
    (nccl, comm), state = me.state["library"], c_int()
    tensor = torch.ones(COUNT, device="cuda")
    nccl.AllReduce(tensor, tensor, COUNT, FLOAT, SUM, comm, stream())
    os.kill(victim, signal.SIGKILL)
    while state.value == 0:
        time.sleep(0.01)
        nccl.CommGetAsyncError(comm, byref(state))
    message, was_waiting = nccl.raw.ncclGetLastError(comm), not torch.cuda.current_stream().query()
    nccl.CommAbort(comm)
    torch.cuda.synchronize()
    return state.value, message.decode(), was_waiting


def test_a_dead_rank_is_named_and_an_abort_frees_the_stream(launch):
    two = launch(2)
    two.run(_warm_up)
    [(code, message, was_waiting)] = two.run(_outlive, two.pids[1], on=[0], timeout=30)
    assert code == REMOTE_ERROR and re.search("rank 1, .*died", message) and was_waiting


def _both_backends(me):
    sums = []
    for group in (dist.group.WORLD, dist.new_group(backend="nccl")):
        dist.all_reduce(tensor := me.tensor([me.rank + 1.0]), group=group)
        sums.append(tensor.item())
    # The backend's communicator is the real NCCL's, and the preloaded functions still take it.
    sums.append(sum_of_ranks(Library(), rsccl.nccl.handle().ptr, me.rank))
    return sums, b"rsccl/1" in torch.cuda.nccl.unique_id()


def test_preloaded_it_serves_torchs_nccl_beside_the_backend(launch):
    two = launch(2, "cuda", env={"LD_PRELOAD": rsccl.nccl.library_path()}, fresh=True)
    assert two.run(_both_backends) == [([3, 3, 3], True)] * 2
    assert two.leave() == [0, 0]


def test_the_example(mps_client):
    output = python(ROOT / "examples/send_weights.py", env=mps_client).stdout
    first, _, last = map(float, re.findall(r"loss (\S+) on 2 servers", output))
    assert last < first / 3
