"""rsccl's own all-reduce kernels, beside sums that torch makes in one process."""

import itertools
import json
import os
import random
import time

import pytest
import torch
import torch.distributed as dist

import rsccl
from harness.commands import python
from rsccl import _launcher

# These kernels take most of the GPU while they wait, so two tests' could block each other.
pytestmark = pytest.mark.gpu_alone

IN_RANK_ORDER = ["broadcast_sum", "gather_sum", "two_shot"]
KERNELS = [*IN_RANK_ORDER, "ring"]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
COUNTS = [0, 1, 7, 256, 4099, 70_001, 3_000_003]
MARGIN = 8


@pytest.fixture
def overlapping(mps_client):
    def require(size):
        if not mps_client and _launcher.gpu_count() < size:
            pytest.skip("kernels that wait for each other need --mps, or a GPU for each rank")

    return require


def inputs(me, count, dtype, seed=0):
    generator = torch.Generator("cuda").manual_seed(seed)
    return torch.randn(me.size, count, generator=generator, device="cuda").to(dtype)


def in_rank_order(rows):
    total = rows[0].float()
    for row in rows[1:]:
        total = total + row
    return total


def peer_memory(me, dtype):
    room = me.cached("room", lambda: rsccl.Communicator.of().empty(2 * (max(COUNTS) + 64)))
    return room.view(dtype)


def _every_shape(me, algo):
    comm, wrong = rsccl.Communicator.of(), []
    for case in itertools.product(DTYPES, COUNTS, [0, 1], [False, True], [False, True]):
        dtype, count, offset, is_shared, is_apart = case
        rows, span = inputs(me, count, dtype, count), count + 2 * MARGIN
        room = peer_memory(me, dtype)[: 2 * span]
        room = (room if is_shared else torch.empty_like(room)).fill_(77)
        tensor = room[MARGIN + offset :][:count].copy_(rows[me.rank])
        out = room[span + MARGIN :][:count] if is_apart else tensor
        expected = room.clone()
        op = dist.ReduceOp.AVG if offset else dist.ReduceOp.SUM
        # Torch multiplies by the reciprocal of a plain number, but divides by a tensor.
        total = in_rank_order(rows) / me.tensor([me.size if offset else 1])
        expected[out.storage_offset() - room.storage_offset() :][:count] = total
        comm.all_reduce(tensor, op, out=out if is_apart else None, algo=algo)
        slack = 0 if algo in IN_RANK_ORDER else max(torch.finfo(dtype).eps, 1e-6)
        if not torch.allclose(room, expected, rtol=slack, atol=slack * 4):
            wrong.append(case)
        me.state["bits"] = out.view(torch.int16).long().sum().item()
    return wrong, me.state["bits"]


@pytest.mark.parametrize("algo", KERNELS)
@pytest.mark.parametrize("size", [2, 3, 8])
def test_any_length_alignment_and_place_gives_the_same_right_bits(ranks, overlapping, size, algo):
    overlapping(size)
    results = ranks(size, "cuda").run(_every_shape, algo)
    assert results == [([], results[0][1])] * size


def _rounds_once(me, algo):
    tensor = torch.full((5000,), [256.0, 1, 1][me.rank], dtype=torch.bfloat16, device="cuda")
    rsccl.Communicator.of().all_reduce(tensor, algo=algo)
    return set(tensor.tolist())


@pytest.mark.parametrize("algo", KERNELS)
def test_bfloat16_is_rounded_once(ranks, algo):
    assert ranks(3, "cuda").run(_rounds_once, algo) == [{258}] * 3


def _replayed(me):
    comm, source = rsccl.Communicator.of(), torch.zeros(9000, device="cuda")
    tensors = [source.clone() for _ in KERNELS]

    def step():
        # Blocking and async calls run on different streams, and must still take turns.
        works = [
            comm.all_reduce(tensor.copy_(source), algo=algo, async_op=index % 2 == 0)
            for index, (tensor, algo) in enumerate(zip(tensors, KERNELS, strict=True))
        ]
        for work in filter(None, works):
            work.wait()

    step()
    graph, seen = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        step()
    for value, run in enumerate([graph.replay, graph.replay, step, graph.replay], 1):
        source.fill_(value * 10**me.rank)
        run()
        seen.append(set(torch.cat(tensors).tolist()))
    return seen


def test_graphs_replay_between_eager_calls(ranks):
    assert ranks(2, "cuda").run(_replayed) == [[{11}, {22}, {33}, {44}]] * 2


def _back_to_back(me, calls):
    comm, shared, own = rsccl.Communicator.of(), random.Random(0), random.Random(me.rank)
    pattern = (torch.arange(1 << 20, device="cuda") % 127).float()
    rooms = [torch.empty_like(pattern), peer_memory(me, torch.float32)]
    weight, wrong = sum(range(me.size + 1)), torch.zeros((), dtype=torch.int64, device="cuda")
    for call in range(calls):
        count, scale = int(2 ** shared.uniform(0, 20)), call % 100 + 1
        tensor = shared.choice(rooms)[:count]
        torch.mul(pattern[:count], scale * (me.rank + 1), out=tensor)
        if (delay := own.random()) < 0.05:
            torch.cuda._sleep(int(delay * 2e6))
        elif delay < 0.052:
            time.sleep(0.002)
        comm.all_reduce(tensor, algo=shared.choice(KERNELS))
        wrong += tensor.sub_(pattern[:count], alpha=scale * weight).any()
    return wrong.item()


def test_many_calls_back_to_back_with_ranks_out_of_step(ranks, overlapping):
    overlapping(3)
    calls = int(os.environ.get("RSCCL_TEST_CALLS", "100000"))
    assert ranks(3, "cuda").run(_back_to_back, calls, timeout=600) == [0] * 3


def _sum_after_a_late_product(me):
    comm, tensor = rsccl.Communicator.of(), torch.ones(1 << 22, device="cuda")
    matrix = torch.ones(2048, 2048, dtype=torch.bfloat16, device="cuda")
    comm.all_reduce(tensor, algo="two_shot")
    if me.rank == 0:
        time.sleep(0.5)
        tensor += (matrix @ matrix)[0, 0]
    comm.all_reduce(tensor, algo="two_shot")
    return tensor.unique().tolist()


def test_a_late_rank_can_compute_while_the_others_wait(ranks, overlapping):
    overlapping(3)
    assert ranks(3, "cuda").run(_sum_after_a_late_product) == [[9 + 2048]] * 3


def _whole_and_in_pieces(me):
    group = dist.new_group(pg_options=rsccl.Options(deterministic=True))
    rows = inputs(me, 100_000, torch.float32)
    whole, pieces = rows[me.rank].clone(), rows[me.rank].clone()
    for tensor in (whole, *pieces.split([7, 30_000, 69_993])):
        dist.all_reduce(tensor, group=group)
    with pytest.raises(dist.DistBackendError, match="deterministic"):
        rsccl.Communicator.of(group).all_reduce(whole, algo="ring")
    dist.destroy_process_group(group)
    return torch.equal(whole, pieces), torch.equal(whole, in_rank_order(rows))


def test_a_deterministic_group_gives_bits_that_ignore_bucketing(ranks):
    assert ranks(3, "cuda").run(_whole_and_in_pieces) == [(True, True)] * 3


def _kernels_run(me, options=None):
    group = dist.new_group(pg_options=options and rsccl.Options(**options))
    floats, integers = me.tensor([1.0]), me.tensor([1])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        dist.all_reduce(floats, group=group)
        dist.all_reduce(integers, group=group)
        torch.cuda.synchronize()
    assert (floats.item(), integers.item()) == (2, 2)
    hardware = group._get_backend(me.device)._hardware(me.device.index)
    dist.destroy_process_group(group)
    return sorted({event.name for event in profile.events()} & set(KERNELS)), hardware


def _with_variable(me, name, value):
    os.environ[name] = value
    try:
        return _kernels_run(me)[0]
    finally:
        del os.environ[name]


def test_the_choice_comes_from_the_group_the_variable_or_rank_0s_table(launch, tmp_path):
    ranks = launch(2, "cuda")
    (untuned, hardware), _ = ranks.run(_kernels_run)
    assert untuned == []
    assert ranks.run(_kernels_run, {"algorithm": "ring"})[1][0] == ["ring"]
    assert ranks.run(_with_variable, "RSCCL_ALGO", "two_shot") == [["two_shot"]] * 2

    rules = [{"up_to_bytes": 1024, "algorithm": "gather_sum"}]
    table = {"hardware": hardware, "ordinary": rules, "peer_memory": []}
    (tmp_path / "0").write_text(json.dumps({"version": 1, "tables": [table]}))
    for rank in range(2):
        ranks.start(_with_variable, "RSCCL_TUNING_FILE", str(tmp_path / str(rank)), on=[rank])
    assert ranks.results() == [["gather_sum"]] * 2


def _refusals(me):
    comm = rsccl.Communicator.of()
    with pytest.raises(dist.DistBackendError, match="takes float32, float16 and bfloat16"):
        comm.all_reduce(me.tensor([1]), algo="two_shot")
    with pytest.raises(dist.DistBackendError, match="takes SUM and AVG"):
        comm.all_reduce(me.tensor([1.0]), dist.ReduceOp.MAX, algo="ring")
    with pytest.raises(ValueError, match="rank 0 allocates 4 bytes, but rank 1 allocates 8"):
        comm.empty(1 + me.rank)
    tensor = me.tensor([1.0])
    comm.all_reduce(tensor, algo="two_shot")
    return tensor.item()


def test_a_refusal_says_why_and_leaves_the_group_usable(ranks):
    assert ranks(2, "cuda").run(_refusals) == [2, 2]


def _gathered_by(me, path):
    os.environ["RSCCL_TUNING_FILE"] = str(path)
    group = dist.new_group()
    part, whole = me.tensor([me.rank + 1.0]), me.tensor([0.0, 0.0])
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            dist.all_gather_into_tensor(whole, part, group=group)
            rsccl.Communicator.of(group).send_recv([(part, 1 - me.rank)], [(part, 1 - me.rank)])
            assert (whole.tolist(), part.item()) == ([1, 2], 2 - me.rank)
    finally:
        del os.environ["RSCCL_TUNING_FILE"]
    dist.destroy_process_group(group)
    return [event.name for event in profile.events() if event.name.startswith("transfer")]


def test_tune_saves_a_table_that_jobs_on_this_hardware_follow(
    ranks, overlapping, mps_client, tmp_path
):
    overlapping(2)
    path = tmp_path / "tuning.json"
    python("-m", "rsccl", "tune", "--ranks=2", "--largest=1", f"--output={path}", env=mps_client)
    [table] = json.loads(path.read_text())["tables"]
    assert table["hardware"].startswith("2 ranks on ") and len(table["operations"]) == 8
    for rules in (table["ordinary"], table["peer_memory"], *table["operations"].values()):
        assert [rule["up_to_bytes"] for rule in rules] == [1024 * 4**step for step in range(6)]
        assert all(rule["algorithm"] in rule["microseconds"] for rule in rules)

    # These ranks have NCCL, which the table displaces where it names an algorithm.
    job = ranks(2, "cuda")
    table["hardware"] = job.run(_kernels_run)[0][1]
    for link, algorithm, launches in [
        ("peer", "nccl", []),
        ("peer", "direct", ["transfer_packets"] * 2),
        ("host", "direct", ["transfer"] * 2),
    ]:
        rules = [{"up_to_bytes": 1024, "algorithm": algorithm}]
        table.update(link=link, operations={"all_gather": rules, "send_recv": rules})
        path.write_text(json.dumps({"version": 2, "tables": [table]}))
        assert job.run(_gathered_by, path) == [launches] * 2
