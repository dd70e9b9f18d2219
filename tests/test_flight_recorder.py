"""Torch's flight recorder, read through torch's own dump functions."""

import contextlib
import functools
import json
import pickle

import pytest
import torch
import torch.distributed as dist

from faults.common import caught, eventually, set_timeout

ON = {"TORCH_FR_BUFFER_SIZE": "50"}
TORCH_RECORDS = hasattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS")
WHICH = {"backend": "rsccl"} if TORCH_RECORDS else {}
rsccl_records = pytest.mark.skipif(TORCH_RECORDS, reason="this torch makes the entries itself")


def _dump(me=None, **which):
    return pickle.loads(torch._C._distributed_c10d._dump_fr_trace(**WHICH, **which))


def _states():
    return [(entry["state"], entry["retired"]) for entry in _dump()["entries"]]


def _settled(me):
    eventually(lambda: all(retired for _, retired in _states()))
    return _dump()


def _make_calls(me):
    ones = functools.partial(torch.ones, device=me.device)
    pair = dist.new_group([0, 1], group_desc="pipeline")
    dist.all_reduce(total := ones(3, 5))
    dist.broadcast(ones(7, dtype=torch.int64), 0, async_op=True).wait()
    dist.all_gather_into_tensor(ones(8), ones(4), group=pair)
    (dist.recv if me.rank else dist.send)(ones(6), 1 - me.rank, group=pair)
    assert (total == 2).all()
    as_json = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(**WHICH))
    return _settled(me), len(as_json["entries"]), pair.group_name


def test_each_call_is_there_once_with_its_group_sizes_and_stack(launch, device):
    for rank, (dump, count, pair) in enumerate(launch(2, device, env=ON).run(_make_calls)):
        total, broadcast, gather, transfer = entries = dump["entries"]
        assert count == 4
        assert total["profiling_name"] == "rsccl:all_reduce"
        assert (total["input_sizes"], total["output_sizes"]) == ([[3, 5]], [[3, 5]])
        assert broadcast["profiling_name"] == "rsccl:broadcast"
        assert broadcast["input_dtypes"] == ["Long"]
        assert (gather["input_sizes"], gather["output_sizes"]) == ([[4]], [[8]])
        assert gather["process_group"] == (pair, "pipeline")
        assert transfer["profiling_name"] == ["rsccl:send 0->1", "rsccl:recv 1<-0"][rank]
        assert [entry["is_p2p"] for entry in entries] == [False, False, False, True]
        assert [entry["collective_seq_id"] for entry in entries[:3]] == [1, 2, 1]
        assert {entry["state"] for entry in entries} == {"completed"}
        assert all("_make_calls" in [frame["name"] for frame in e["frames"]] for e in entries)
        assert dump["pg_config"][pair] == {"name": pair, "desc": "pipeline", "ranks": "[0, 1]"}


def _sum(me, times=1, **how):
    works = [dist.all_reduce(me.tensor([1.0]), **how) for _ in range(times)]
    me.state["works"] = works


def _pending(me):
    return _states(), len(_dump(onlyActive=True)["entries"])


def test_a_call_is_completed_only_once_it_has_run(launch, device):
    ranks = launch(2, device, env=ON)
    ranks.run(_sum)
    ranks.run(_settled)
    # On CUDA a blocking call returns before it has run, too.
    ranks.run(_sum, async_op=device == "cpu", on=[0])
    assert ranks.run(_pending, on=[0]) == [([("completed", True), ("scheduled", False)], 1)]
    ranks.run(_sum, on=[1])
    ranks.run(_settled)
    assert ranks.run(_pending) == [([("completed", True)] * 2, 0)] * 2

    ranks.run(_sum, 120, async_op=True)
    for dump in ranks.run(_settled):
        assert [entry["collective_seq_id"] for entry in dump["entries"]] == list(range(73, 123))


def test_a_timeout_writes_torchs_file(launch, tmp_path):
    env = {"TORCH_FR_DUMP_TEMP_FILE": str(tmp_path / "rank"), "RSCCL_TRACE_DIR": str(tmp_path)}
    ranks = launch(2, env=ON | env)
    ranks.run(_sum)
    ranks.run(set_timeout, 0.3)
    assert "timed out" in ranks.run(caught, _sum, on=[0])[0].message

    def states(rank):
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            entries = pickle.loads((tmp_path / f"rank{rank}").read_bytes())["entries"]
            return [entry["state"] for entry in entries]

    eventually(lambda: [states(0), states(1)] == [["completed", "scheduled"], ["completed"]])


def _count(me):
    _sum(me)
    return len(_dump()["entries"])


@pytest.mark.parametrize("env", [{}, {"TORCH_FR_BUFFER_SIZE": "0"}], ids=["unset", "0"])
def test_nothing_is_recorded_unless_asked_for(launch, env):
    assert launch(1, env=env).run(_count) == [0]


def _batch_and_refusal(me):
    peer = 1 - me.rank
    calls = [dist.P2POp(call, me.tensor([1.0]), peer) for call in (dist.isend, dist.irecv)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    with pytest.raises(ValueError, match="rsccl"):
        dist.all_gather_into_tensor(me.tensor([0.0] * 3), me.tensor([1.0]))
    dist.all_gather([me.tensor([0.0] * 3) for _ in range(2)], me.tensor([1.0] * 3))
    return _settled(me)["entries"]


@rsccl_records
def test_batches_lists_and_refused_calls(launch, device):
    *batch, refused, gather = launch(2, device, env=ON).run(_batch_and_refusal)[0]
    assert [(entry["profiling_name"], entry["p2p_seq_id"]) for entry in batch] == [
        ("rsccl:send 0->1", 1),
        ("rsccl:recv 0<-1", 1),
        ("rsccl:coalesced", 1),
    ]
    assert (refused["state"], refused["retired"]) == ("scheduled", True)
    assert (gather["collective_seq_id"], gather["output_sizes"]) == (1, [[2, 3]])


def _capture(me):
    _sum(me)
    tensor, graph = me.tensor([1.0]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
    for _ in range(3):
        graph.replay()
    return tensor.item(), len(_settled(me)["entries"])


@pytest.mark.gpu
def test_recording_does_not_break_a_capture(launch):
    entries = 1 if TORCH_RECORDS else 2
    assert launch(2, "cuda", env=ON).run(_capture) == [(8, entries)] * 2
