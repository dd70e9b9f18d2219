"""Faults on the GPU. Every test starts its own ranks, outside MPS."""

import contextlib
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from faults.common import caught
from gpu.common import LONG_ENOUGH, failure, reduce_and_synchronize, shrink_and_reduce, started

pytestmark = pytest.mark.gpu


def test_survivors_leave_a_cuda_sync_name_the_dead_rank_and_carry_on(launch, path):
    ranks = started(launch, 3, path=path)
    ranks.start(reduce_and_synchronize, on=[0, 1])
    time.sleep(0.5)
    os.kill(ranks.pids[2], signal.SIGKILL)
    for message in ranks.results(on=[0, 1], timeout=LONG_ENOUGH):
        assert "rank 2" in message
    assert ranks.run(shrink_and_reduce, 2, on=[0, 1]) == [3, 3]


def test_by_default_stuck_work_ends_the_process_before_garbage_is_read(launch):
    ranks = started(launch, env={})
    ranks.start(reduce_and_synchronize, on=[0])
    time.sleep(0.5)
    os.kill(ranks.pids[1], signal.SIGKILL)
    assert ranks.exit_code(0, LONG_ENOUGH) == 1
    assert "rank 1" in ranks.output(0)
    assert "TORCH_NCCL_ASYNC_ERROR_HANDLING=2" in ranks.output(0)


@pytest.mark.parametrize("state", ["alive", "stopped"])
def test_a_timeout_names_the_absent_rank(launch, state):
    ranks = started(launch, timeout=2)
    if state == "stopped":
        os.kill(ranks.pids[1], signal.SIGSTOP)
    [message] = ranks.run(reduce_and_synchronize, on=[0], timeout=LONG_ENOUGH)
    assert "rank 1" in message and "all_reduce" in message and state in message


def _raises_in_the_call(me):
    with pytest.raises(dist.DistBackendError) as raised:
        dist.all_reduce(me.tensor([1.0]))
    return str(raised.value)


def test_blocking_wait_raises_in_the_call(launch):
    ranks = started(launch, timeout=2, env={"TORCH_NCCL_BLOCKING_WAIT": "1"})
    assert "rank 1" in ranks.run(_raises_in_the_call, on=[0], timeout=LONG_ENOUGH)[0]


def test_set_up_that_a_rank_never_joins_names_it(launch):
    ranks = launch(2, "cuda", timeout=5)
    assert "rank 1" in ranks.run(_raises_in_the_call, on=[0], timeout=LONG_ENOUGH)[0]
    assert ranks.leave() == [0, 0]


def _counts(me):
    dist.all_reduce(torch.ones(1000 + 8 * me.rank, device="cuda"))


def _reductions(me):
    dist.all_reduce(me.tensor([1.0]), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][me.rank])


def _dtypes(me):
    dist.all_reduce(me.tensor([1], [torch.float32, torch.int32][me.rank]))


def _roots(me):
    dist.broadcast(me.tensor([1.0]), me.rank)


def _collectives(me):
    dist.broadcast(me.tensor([1.0]), 0) if me.rank else dist.all_reduce(me.tensor([1.0]))


def _splits(me):
    output, tensor = torch.zeros(4, device="cuda"), torch.zeros(4, device="cuda")
    dist.all_to_all_single(output, tensor, [2, 2], [2, 2]) if me.rank else dist.all_to_all_single(
        output, tensor, [1, 3], [1, 3]
    )


def _tags(me):
    for tag in (2, 1) if me.rank else (1, 2):
        (dist.irecv if me.rank else dist.isend)(me.tensor([1.0]), 1 - me.rank, tag=tag)


def _sizes(me):
    (dist.irecv if me.rank else dist.isend)(torch.ones(10 + me.rank, device="cuda"), 1 - me.rank)


def _disagree(me, call):
    try:
        call(me)
    except dist.DistBackendError as error:
        return str(error)
    message = failure(me)
    torch.cuda.synchronize()
    return message


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (_counts, ["1000", "1008"]),
        (_reductions, ["SUM", "MAX"]),
        (_dtypes, ["float32", "int32"]),
        (_roots, ["root 0", "root 1"]),
        (_collectives, ["broadcast", "all_reduce"]),
        (_splits, ["all_to_all"]),
        (_tags, ["tag 1", "tag 2"]),
        (_sizes, ["10", "11"]),
    ],
)
def test_a_mismatch_fails_the_group_and_shows_both_sides(launch, call, words):
    for message in started(launch).run(_disagree, call, timeout=2 * LONG_ENOUGH):
        assert all(word in message for word in ["rank 0", "rank 1", *words]), message


def _capture(me):
    tensor, graph = me.tensor([1.0]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
    me.state["graph"] = graph, tensor
    graph.replay()
    return tensor.item()


def _replay_alone(me):
    me.state["graph"][0].replay()
    torch.cuda.synchronize()
    return failure(me)


def test_a_skipped_replay_times_out(launch, path):
    ranks = started(launch, timeout=2, path=path)
    assert ranks.run(_capture) == [2, 2]
    assert "all_reduce" in ranks.run(_replay_alone, on=[0], timeout=LONG_ENOUGH)[0]


def test_destroy_and_exit_do_not_wait_for_a_live_graph(launch, path):
    ranks = started(launch, path=path, fresh=True)
    assert ranks.run(_capture) == [2, 2]
    assert ranks.leave(timeout=8) == [0, 0]


def _end_with_work_pending(me, how):
    work = dist.all_reduce(me.tensor([1.0]), async_op=True)
    dist.group.WORLD.abort() if how == "abort" else dist.destroy_process_group()
    torch.cuda.synchronize()
    with pytest.raises(dist.DistBackendError):
        work.wait()
    return type(work.exception())


@pytest.mark.parametrize("how", ["abort", "destroy"])
def test_ending_a_group_with_work_pending_returns_and_waiters_raise(launch, how, path):
    ranks = started(launch, env={}, path=path)
    assert ranks.run(_end_with_work_pending, how, on=[0], timeout=8) == [dist.DistBackendError]


def _finish_with_a_collective(me):
    time.sleep(2 * me.rank)
    tensor = me.tensor([1.0])
    dist.all_reduce(tensor)
    dist.destroy_process_group()
    return tensor.item()


def test_destroy_lets_a_slower_rank_finish_the_last_collective(launch):
    assert started(launch).run(_finish_with_a_collective) == [2, 2]


def test_exit_without_destroy_is_quiet(launch):
    ranks = started(launch, fresh=True, env={})
    assert ranks.leave(destroy=False) == [0, 0]
    assert [ranks.output(rank) for rank in range(2)] == ["", ""]


def _wait_until_interrupted(me):
    work = dist.all_reduce(me.tensor([1.0]), async_op=True)
    with pytest.raises(KeyboardInterrupt):
        work.wait(timedelta(seconds=600))
    torch.cuda.synchronize()
    return work.is_completed()


def test_ctrl_c_ends_a_wait_for_the_gpu(launch):
    ranks = started(launch, env={})
    ranks.start(_wait_until_interrupted, on=[0])
    time.sleep(1)
    os.kill(ranks.pids[0], signal.SIGINT)
    assert ranks.results(on=[0], timeout=LONG_ENOUGH) == [True]


def _contexts_after_barrier(me):
    dist.barrier()
    return [torch._C._cuda_hasPrimaryContext(index) for index in range(torch.cuda.device_count())]


def test_a_barrier_makes_no_context(launch):
    for contexts in launch(2, "cuda", set_device=False).run(_contexts_after_barrier):
        assert not any(contexts)


def _run_far_ahead(me, calls):
    """Rank 0 goes on until the queue of its stuck stream is full."""
    tensor = me.tensor([0.0])
    with contextlib.suppress(dist.DistBackendError):
        for _ in range(calls[me.rank]):
            dist.all_reduce(tensor.add_(0))
    return failure(me)


def test_a_timeout_names_the_skipped_call_of_a_burst_that_fills_the_queue(launch):
    ranks = started(launch, timeout=3)
    for message in ranks.run(_run_far_ahead, [100_000, 3], timeout=LONG_ENOUGH):
        assert "#5 timed out on rank 0" in message and "waiting for rank 1" in message, message


def _replay_after_the_failure(me):
    failure(me)
    me.state["graph"][0].replay()
    torch.cuda.synchronize()


def test_by_default_no_graph_replays_without_its_collectives(launch, path):
    ranks = started(launch, env={}, path=path)
    ranks.run(_capture)
    os.kill(ranks.pids[1], signal.SIGKILL)
    ranks.start(_replay_after_the_failure, on=[0])
    assert ranks.exit_code(0, LONG_ENOUGH) == 1


def test_by_default_a_failure_during_destroy_ends_the_process_too(launch):
    ranks = started(launch, env={})
    ranks.start(_finish_with_a_collective, on=[0])
    time.sleep(0.5)
    os.kill(ranks.pids[1], signal.SIGKILL)
    assert ranks.exit_code(0, LONG_ENOUGH) == 1


def _reduce_after_a_forked_child_tried(me):
    tensor = me.tensor([1.0])
    if (child := os.fork()) == 0:
        raised = caught(me, lambda me: dist.all_reduce(tensor))
        os._exit(0 if raised and "forked" in raised.message else 1)
    assert os.waitpid(child, 0)[1] == 0
    dist.all_reduce(tensor)
    return tensor.item()


def test_a_forked_child_gets_an_error_and_its_parent_goes_on(launch):
    assert started(launch).run(_reduce_after_a_forked_child_tried, timeout=LONG_ENOUGH) == [2, 2]
