"""Every operation over peer memory and over pinned host memory, beside what torch makes alone."""

import itertools
import os
import random
import time

import pytest
import torch
import torch.distributed as dist

import rsccl
from rsccl import _launcher
from rsccl._bench import operations

# These kernels take most of the GPU while they wait, so two tests' could block each other.
pytestmark = pytest.mark.gpu_alone

CALLS = {name: it.prepare for name, it in operations.OPERATIONS.items() if name != "barrier"}
CALLS["send_recv"] = operations.shift
LINKS = ["peer", "host"]
ALGORITHMS = ["direct", "relay", "copy_engines"]


@pytest.fixture
def overlapping_ranks(ranks, mps_client):
    def start(size):
        if not mps_client and _launcher.gpu_count() < size:
            pytest.skip("kernels that wait for each other need --mps, or a GPU for each rank")
        return ranks(size, "cuda")

    return start


def group_over(link, algorithm="auto"):
    return dist.new_group(pg_options=rsccl.Options(local_transport=link, algorithm=algorithm))


def prepare(me, group, name, count, seed, dtype=torch.bfloat16):
    data = operations.Data(me.rank, me.size, count * me.size, dtype, me.device, seed)
    return CALLS[name](data, group=group, async_op=False)


def _out_of_step(me, link, algorithm, rounds, most):
    group, wrong = group_over(link, algorithm), []
    shared, own = random.Random(0), random.Random(me.rank)
    for turn in range(rounds):
        cases = [(name, int(most ** shared.random())) for name in 3 * list(CALLS)]
        shared.shuffle(cases)
        calls = [prepare(me, group, *case, 100 * turn + at) for at, case in enumerate(cases)]
        for call in calls:
            if (delay := own.random()) < 0.3:
                torch.cuda._sleep(int(delay * 1e6))
            elif delay < 0.31:
                time.sleep(0.002)
            call.run()
        checked = zip(cases, calls, strict=True)
        wrong += [case for case, call in checked if not operations.is_right(call, me.size)]
    dist.destroy_process_group(group)
    return wrong


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("size", [2, 3, 8])
def test_calls_of_any_length_back_to_back_with_ranks_out_of_step(
    overlapping_ranks, size, link, algorithm
):
    rounds = int(os.environ.get("RSCCL_TEST_ROUNDS", "4"))
    results = overlapping_ranks(size).run(_out_of_step, link, algorithm, rounds, (24 << 20) // size)
    assert results == [[]] * size


def _few_calls(me, link):
    group, wrong = group_over(link), []
    for case in itertools.product(CALLS, [5, 1 << 16, 100_003]):
        call = prepare(me, group, *case, 0)
        call.run()
        wrong += [] if operations.is_right(call, me.size) else [case]
    dist.destroy_process_group(group)
    return wrong


# Short enough for time slices, which is how compute-sanitizer runs the ranks.
@pytest.mark.parametrize("link", LINKS)
def test_a_few_calls_are_right_with_or_without_mps(ranks, link):
    assert ranks(3, "cuda").run(_few_calls, link, timeout=300) == [[]] * 3


def _kernels_of_few_calls(me):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        _few_calls(me, "peer")
    return {event.name for event in profile.events()}


def test_those_calls_reach_the_general_kernel_and_both_of_one_step(ranks):
    for names in ranks(3, "cuda").run(_kernels_of_few_calls):
        assert {"transfer", "transfer_packets", "transfer_slots"} <= names


def _replayed(me, link, algorithm):
    group, seen = group_over(link, algorithm), []
    comm, source = rsccl.Communicator.of(group), torch.zeros(1, device="cuda")
    sizes = (5, 300_001)
    own = [torch.empty(count, device="cuda") for count in sizes]
    whole, crossed = ([it.repeat(me.size) for it in own] for _ in range(2))

    def step():
        for part, gathered, other in zip(own, whole, crossed, strict=True):
            comm.all_gather(gathered, part.copy_(source), async_op=True).wait()
            comm.all_to_all(other, gathered)
            comm.reduce_scatter(part, other)
            comm.send_recv([(part, 1 - me.rank)], [(part, 1 - me.rank)])

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    for value, run in enumerate([graph.replay, graph.replay, step, graph.replay], 1):
        source.fill_(value * 10**me.rank)
        run()
        seen += torch.cat(own).unique().tolist()
    del graph
    dist.destroy_process_group(group)
    return seen


@pytest.mark.parametrize("algorithm", ["direct", "copy_engines"])
@pytest.mark.parametrize("link", LINKS)
def test_graphs_replay_between_eager_calls(overlapping_ranks, link, algorithm):
    # The all-to-all gives a rank its own value from both, so each sum has one of either rank's.
    expected = [[11, 22, 33, 44]] * 2
    assert overlapping_ranks(2).run(_replayed, link, algorithm) == expected


def _bits(me, link, algorithm):
    group = group_over(link, algorithm)
    generator, wrong = torch.Generator("cuda").manual_seed(0), []
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for count in (7, 100_003):
            rows = torch.randn(me.size, me.size * count, generator=generator, device="cuda").to(
                dtype
            )
            total = sum(rows[1:], rows[0].float()).to(dtype)
            whole, part = rows[me.rank].clone(), rows.new_empty(count + 1)[1:]
            dist.reduce_scatter_tensor(part, whole, group=group)
            dist.all_reduce(whole, group=group)
            if not (torch.equal(whole, total) and torch.equal(part, total.chunk(me.size)[me.rank])):
                wrong.append((dtype, count))
    dist.destroy_process_group(group)
    return wrong


@pytest.mark.parametrize("algorithm", ["direct", "relay"])
@pytest.mark.parametrize("link", LINKS)
def test_sums_are_in_float32_and_rank_order(overlapping_ranks, link, algorithm):
    assert overlapping_ranks(3).run(_bits, link, algorithm) == [[]] * 3


def _quantized(me, link):
    group = group_over(link)
    rows = torch.randn(me.size, 1 << 20, generator=torch.Generator().manual_seed(0)).cuda()
    tensor, total = rows[me.rank].clone(), rows.sum(0)
    rsccl.Communicator.of(group).all_reduce(tensor, algo="int8")
    error = ((tensor - total).norm() / total.norm()).item()
    dist.destroy_process_group(group)
    return error


@pytest.mark.parametrize("link", LINKS)
def test_a_lossy_codec_keeps_its_error(overlapping_ranks, link):
    assert all(0.001 < error < 0.015 for error in overlapping_ranks(3).run(_quantized, link))


def _launches(me):
    group = group_over("peer")
    calls = [prepare(me, group, name, 64, 0) for name in CALLS]
    [call.run() for call in calls]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        [call.run() for call in calls]
        torch.cuda.synchronize()
    dist.destroy_process_group(group)
    on_gpu = [it for it in profile.events() if it.device_type == torch.autograd.DeviceType.CUDA]
    return sorted(it.name for it in on_gpu if not it.is_user_annotation)


def test_a_call_or_a_batch_is_one_launch(overlapping_ranks):
    expected = ["broadcast_sum"] + ["transfer_packets"] * (len(CALLS) - 1)
    assert overlapping_ranks(2).run(_launches) == [expected] * 2


def _named_kernel_over_host_memory(me):
    group = group_over("host")
    comm, tensor = rsccl.Communicator.of(group), me.tensor([1.0])
    with pytest.raises(dist.DistBackendError, match="it needs peer memory"):
        comm.all_reduce(tensor, algo="two_shot")
    comm.all_reduce(tensor)
    total = tensor.item()
    dist.destroy_process_group(group)
    return total


def test_a_kernel_that_needs_peer_memory_is_refused_over_host_memory(overlapping_ranks):
    assert overlapping_ranks(2).run(_named_kernel_over_host_memory) == [2, 2]
