"""rsccl's own link between hosts. The property, graph and fault tests run on it too."""

import functools
import itertools
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import rsccl
from faults.common import caught, expect
from gpu.common import LONG_ENOUGH, started, warm_up
from rsccl._launcher import bytes_sent

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
# More than the rings and the workspace hold, and no multiple of anything.
LONG = 20_000_003


def _group(me, compression):
    options = rsccl.Options(compression=compression)
    return me.cached(compression, lambda: dist.new_group(pg_options=options, timeout=me.timeout))


def _normal(me, rank, dtype, count=LONG):
    generator = torch.Generator(me.device).manual_seed(rank)
    return torch.randn(count, generator=generator, device=me.device).to(dtype)


def _same_bits(a, b):
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def _sum_in_order(me, hosts, dtype, count=LONG):
    terms = [_normal(me, rank, dtype, count).float() for rank in range(me.size)]
    on = [[t for t, at in zip(terms, hosts, strict=True) if at == host] for host in set(hosts)]
    return functools.reduce(torch.add, [functools.reduce(torch.add, it) for it in on]).to(dtype)


def _sums_are_exact(me, hosts):
    for dtype in FLOATS:
        wanted = _sum_in_order(me, hosts, dtype)
        for compression, buckets in [("off", 1), ("auto", 1), ("lossless", 7)]:
            tensor, group = _normal(me, me.rank, dtype), _group(me, compression)
            count = LONG // me.size
            part = torch.empty(count, dtype=dtype, device=me.device)
            dist.reduce_scatter_tensor(part, tensor[: count * me.size], group=group)
            assert _same_bits(part, wanted[me.rank * count :][:count]), (dtype, compression)
            for bucket in [tensor[:1001], *tensor[1001:].chunk(buckets)]:
                dist.all_reduce(bucket, group=group)
            assert _same_bits(tensor, wanted), (dtype, compression)


@pytest.mark.parametrize("hosts", [(0, 1), (0, 1, 2), (0, 1, 0), (0, 0, 1, 1)])
@pytest.mark.gpu_alone
def test_sums_are_rounded_once_whatever_the_buckets_and_the_compression(ranks, hosts):
    ranks(len(hosts), "cuda", hosts=hosts).run(_sums_are_exact, hosts)


def _check_eagerly_and_replayed(me, hosts, dtype, count):
    wanted = _sum_in_order(me, hosts, dtype, me.size * count)
    source = _normal(me, me.rank, dtype, me.size * count)
    total, gathered = torch.empty_like(source), torch.empty_like(source)
    part = torch.empty_like(source[:count])

    def add():
        dist.reduce_scatter_tensor(part, source)
        dist.all_gather_into_tensor(gathered, part)
        dist.all_reduce(total.copy_(source))

    add()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        add()
    for run in (add, graph.replay, graph.replay):
        for output in (total, gathered, part):
            output.zero_()
        run()
        assert _same_bits(total, wanted) and _same_bits(gathered, wanted), (dtype, count, run)


def _sums_of_every_size(me, hosts):
    # Each size takes another way through the host.
    for dtype, count in itertools.product(FLOATS, [1, 333, 3001, 50_001, LONG // 4]):
        _check_eagerly_and_replayed(me, hosts, dtype, count)
    return {segment["is_expandable"] for segment in torch.cuda.memory_snapshot()}


@pytest.mark.parametrize(
    ("hosts", "expandable"), [((0, 0, 1, 1), False), ((0, 0, 1, 1), True), ((0, 0, 0, 1), False)]
)
@pytest.mark.gpu_alone
def test_sums_of_every_size_are_exact_with_nccl_in_each_host(nccl_within_hosts, hosts, expandable):
    """A capture has NCCL register expandable segments, and not torch's other memory."""
    ranks = nccl_within_hosts(hosts, PYTORCH_CUDA_ALLOC_CONF=f"expandable_segments:{expandable}")
    assert ranks.run(_sums_of_every_size, hosts) == [{expandable}] * 4


def _patterns_survive(me):
    patterns = torch.arange(-(1 << 15), 1 << 15, device=me.device).to(torch.int16)
    for dtype in FLOATS:
        sent = _normal(me, 0, dtype, 32 << 16)
        # The sign and the exponent are in the last two bytes of an element.
        sent.view(torch.int16).view(1 << 16, -1)[:, -1] = patterns
        received = sent.clone() if me.rank == 0 else torch.zeros_like(sent)
        before = bytes_sent()
        dist.broadcast(received, 0)
        assert _same_bits(received, sent)
        dist.barrier()
        assert bytes_sent() - before < 0.99 * sent.nbytes


@pytest.mark.gpu_alone
def test_every_bit_pattern_survives_compression(ranks):
    ranks(2, "cuda", hosts=(0, 1)).run(_patterns_survive)


def _share_on_the_wire(me, content, compression):
    tensor, group = _normal(me, me.rank, torch.bfloat16, 1 << 22), _group(me, compression)
    if content == "autocast":
        tensor = tensor.float()
    elif content == "noise":
        tensor.view(torch.int16).random_(-(1 << 15), 1 << 15)
    dist.all_reduce(tensor[:8].clone(), group=group)
    dist.barrier()
    before = bytes_sent()
    dist.all_reduce(tensor, group=group)
    torch.cuda.synchronize()
    dist.barrier()
    return (bytes_sent() - before) / tensor.nbytes


@pytest.mark.parametrize(
    ("content", "compression", "least", "most"),
    [
        ("normal", "auto", 0.65, 0.73),
        ("autocast", "auto", 0.33, 0.42),
        ("noise", "lossless", 0.95, 1.01),
        ("normal", "off", 0.95, 1.01),
    ],
)
@pytest.mark.gpu_alone
def test_the_kernel_counts_fewer_bytes(ranks, content, compression, least, most):
    for share in ranks(2, "cuda", hosts=(0, 1)).run(_share_on_the_wire, content, compression):
        assert least < share < most


def _quantize(me):
    comm, count = rsccl.Communicator.of(), 12 * 400_001
    exact = sum(_normal(me, rank, torch.bfloat16, count).float() for rank in range(me.size))
    tensor = _normal(me, me.rank, torch.bfloat16, count)
    total, part = torch.empty_like(tensor), torch.empty_like(tensor.chunk(me.size)[0])
    comm.reduce_scatter(part, tensor, dist.ReduceOp.AVG, algo="int8")
    comm.all_reduce(tensor, out=total, algo="int8")
    for got, wanted in [(total, exact), (part, exact.chunk(me.size)[me.rank] / me.size)]:
        assert 0.004 < (got - wanted).norm() / wanted.norm() < 0.012
    return total.view(torch.int16).sum().item()


@pytest.mark.parametrize("hosts", [(0, 1, 2), (0, 1, 0), (0, 0, 1, 2)])
@pytest.mark.gpu_alone
def test_a_codec_gives_all_ranks_the_same_close_sums(ranks, hosts):
    assert len(set(ranks(len(hosts), "cuda", hosts=hosts).run(_quantize))) == 1


def _wake_ups_of_pumps():
    pumps = [it for it in Path("/proc/self/task").iterdir() if "pump" in (it / "comm").read_text()]
    lines = [line for it in pumps for line in (it / "status").read_text().splitlines()]
    return [line for line in lines if "ctxt_switches" in line]


def _rest(me):
    dist.all_reduce(torch.ones(1 << 20, device=me.device))
    torch.cuda.synchronize()
    time.sleep(0.3)
    before = _wake_ups_of_pumps()
    time.sleep(0.3)
    assert before and _wake_ups_of_pumps() == before


def _through_nccl(me):
    tensor = me.tensor([1.0])
    rsccl.Communicator.of().all_reduce(tensor, algo="nccl")
    return tensor.item(), dist.group.WORLD._get_backend(me.device)._comm_ptr() != 0


@pytest.mark.gpu
def test_the_log_names_the_path_idle_pumps_sleep_and_nccl_is_still_there(launch):
    ranks = started(launch, env={"RSCCL_LOG": "info"}, path="tcp")
    assert "CUDA tensors move between hosts over TCP, because" in ranks.output(0)
    ranks.run(_rest)
    assert ranks.run(_through_nccl) == [(2, True)] * 2


@pytest.mark.parametrize(
    ("last_ranks", "path"),
    [
        ({}, "TCP, because NCCL would use its sockets"),
        ({"NCCL_NET_PLUGIN": "absent"}, "NCCL, because on rank 1, NCCL_NET_PLUGIN=absent is set"),
    ],
)
@pytest.mark.gpu
def test_by_default_it_is_used_where_every_ranks_nccl_has_only_sockets(launch, last_ranks, path):
    def environment(rank):
        apart = {"RSCCL_HOST_ID": str(rank), "NCCL_HOSTID": str(rank), "RSCCL_LOG": "info"}
        apart["NCCL_SOCKET_IFNAME"] = "lo"
        sockets = {"NCCL_IB_DISABLE": "1", "NCCL_MNNVL_ENABLE": "0", "NCCL_NET_PLUGIN": "none"}
        return {**apart, **sockets, "RSCCL_NETWORK_TRANSPORT": "", **(last_ranks if rank else {})}

    ranks = launch(2, "cuda", env=environment)
    ranks.run(warm_up)
    assert f"CUDA tensors move between hosts over {path}" in ranks.output(0)


def _ring_of_single_calls(me):
    """Each receive is under way before the send that the ring needs is made."""
    sent = torch.full([1 << 22], me.rank + 1.0, device=me.device)
    received = torch.zeros_like(sent)
    before, after = (me.rank - 1) % me.size, (me.rank + 1) % me.size
    for work in [dist.irecv(received, before), dist.isend(sent, after)]:
        work.wait()
    return received.unique().tolist()


@pytest.mark.gpu_alone
def test_receives_may_come_before_sends_around_a_ring(ranks):
    assert ranks(3, "cuda", hosts=(0, 1, 2)).run(_ring_of_single_calls) == [[3], [1], [2]]


def _gather_with_a_late_rank_on_each_host(me):
    part = torch.full([1 << 18], me.rank + 1.0, device=me.device)
    whole = torch.empty(me.size << 18, device=me.device)
    for is_late in (False, me.rank % 2 == 1):
        torch.cuda.synchronize()
        time.sleep(0.3 * is_late)
        dist.all_gather_into_tensor(whole.zero_(), part)
    return whole.view(me.size, -1).mean(1).tolist()


@pytest.mark.gpu_alone
def test_hosts_that_share_a_gpu_leave_room_for_each_others_late_ranks(launch, mps_client):
    if not mps_client:
        pytest.skip("needs --mps")
    variables = {**mps_client, "RSCCL_LOCAL_TRANSPORT": "peer"}
    started = launch(4, "cuda", hosts=(0, 0, 1, 1), env=variables, timeout=15)
    assert started.run(_gather_with_a_late_rank_on_each_host) == [[1, 2, 3, 4]] * 4


def _differ(me):
    tensor = me.state["tensor"] = torch.ones(100_000, device=me.device)
    dist.all_reduce(tensor.view([torch.float32, torch.bfloat16][me.rank]))


def _is_untouched(me):
    return me.state["tensor"].eq(1).all().item()


@pytest.mark.gpu
def test_a_call_that_differs_writes_nothing(launch):
    ranks = started(launch, env={"TORCH_NCCL_BLOCKING_WAIT": "1"}, path="tcp")
    expect(ranks.run(caught, _differ, timeout=LONG_ENOUGH), "ranks disagree", "bfloat16")
    assert ranks.run(_is_untouched) == [True, True]
