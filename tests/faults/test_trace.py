import itertools
import json
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import rsccl
from faults.common import all_reduce, barrier, caught, new_group, set_timeout
from harness.rank import destroy
from rsccl import _cli


@pytest.fixture
def trace(capsys):
    def run(*args, status=0):
        assert _cli.main(["trace", *map(str, args)]) == status
        return "".join(capsys.readouterr())

    return run


def _dump(me, directory=None):
    return rsccl.dump_trace(directory)


def _unlike(me):
    all_reduce(me, 1008 if me.rank == 1 else 1000)


def test_a_mismatch_is_written_out_and_found(launch, traces, trace):
    ranks = launch(3)
    ranks.run(barrier)
    ranks.run(caught, _unlike)
    ranks.run(destroy)
    assert str(traces) in ranks.output(0)
    text = trace()
    assert "Read the records of 3 of 3 ranks." in text
    assert "Group 0 parted at CPU collective #2: " in text
    assert "rank 1 called all_reduce(1008 x float32, SUM)" in text


def test_ranks_that_never_came_are_named_with_or_without_a_record(launch, traces, trace):
    ranks = launch(4)
    ranks.run(barrier)
    ranks.run(set_timeout, 1)
    os.kill(ranks.pids[3], signal.SIGSTOP)
    ranks.run(caught, all_reduce, on=[0, 2])
    ranks.run(_dump, on=[0, 1, 2])
    assert (
        "Group 0 parted at all_reduce(4 x float32, SUM) #2: ranks 0, 2 waited, and rank 1 never "
        "answered it (its last operation was barrier() #1) and rank 3 left no record"
    ) in trace(traces)


def _dawdle(me):
    for _ in range(5):
        time.sleep(0.1 if me.rank == 2 else 0)
        works = [dist.all_reduce(torch.ones(4), async_op=True) for _ in range(2)]
        for work in works:
            work.wait()


def test_a_sound_job_shows_its_slowest_rank_and_a_timeline(launch, tmp_path, trace):
    earlier = launch(2)
    earlier.run(_dump, tmp_path)
    ranks = launch(3)
    ranks.run(new_group, "pair", [1, 2])
    ranks.run(all_reduce, 4, "pair", on=[1, 2])
    ranks.run(_dawdle)
    ranks.run(_dump, tmp_path)

    text = trace(tmp_path, "--timeline", tmp_path / "timeline.json")
    assert "3 of 3 ranks; skipped 2 from earlier jobs" in text
    assert "The ranks agree" in text and "The slowest is global rank 2" in text
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert len(slices) == 3 * 10 + 2
    for first, second in itertools.pairwise(sorted(slices, key=lambda it: (it["pid"], it["tid"]))):
        if (first["pid"], first["tid"]) == (second["pid"], second["tid"]):
            assert first["ts"] + first["dur"] <= second["ts"]


def _record(rank, kind, call, peer, size):
    operation = {"device": "gpu", "number": 1, "kind": kind, "call": call, "bytes": size}
    operation |= {"peer": peer, "tag": 0, "began_us": 1, "ended_us": 2}
    group = {"id": "a", "name": "pp", "rank": rank, "global_ranks": [0, 4], "failure": None}
    group |= {"collectives": {"cpu": 0, "gpu": 0}, "operations": [operation]}
    head = {"format": "rsccl-trace", "version": 1, "host": "h", "pid": rank, "written_us": 3}
    return head | {"groups": [group]}


def test_version_1_files_of_unlike_gpu_transfers_are_read(tmp_path, trace):
    records = [_record(0, "send", "send(8)", 1, 32), _record(1, "recv", "recv(6)", 0, 24)]
    for rank, record in enumerate(records):
        (tmp_path / f"rsccl-h-{rank}.json").write_text(json.dumps(record))
    assert (
        "Group pp parted where rank 0 called GPU send(8) #1, but rank 1 (global rank 4) called "
        "GPU recv(6) #1."
    ) in trace(tmp_path)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "no records in"),
        ('{"format": "rsccl-tr', "is not an rsccl trace"),
        ("[]", "is not an rsccl trace"),
        ('{"format": "rsccl-trace", "version": 1}', "it lacks 'groups'"),
        ('{"format": "rsccl-trace", "version": 2}', "has version 2 of the format"),
    ],
)
def test_bad_input_is_explained(tmp_path, trace, content, complaint):
    if content is not None:
        (tmp_path / "rsccl-h-1.json").write_text(content)
    assert complaint in trace(tmp_path, status=2)


def test_a_directory_that_cannot_be_written_does_not_mask_the_failure(launch, tmp_path):
    (tmp_path / "file").touch()
    ranks = launch(2, env={"RSCCL_TRACE_DIR": str(tmp_path / "file/traces")})
    assert all(outcome.type is OSError for outcome in ranks.run(caught, _dump))
    assert all("1008" in outcome.message for outcome in ranks.run(caught, _unlike))
    ranks.run(destroy)
    assert "could not be recorded" in ranks.output(0)
