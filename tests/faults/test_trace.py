import io
import itertools
import json
import os
import re
import signal
import socket
import time

import pytest
import torch
import torch.distributed as dist

import rsccl
from faults.common import all_reduce, barrier, caught, eventually, new_group, set_timeout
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
    eventually(lambda: str(traces) in ranks.output(0))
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


def _call(number, began=1, ended=2, kind="all_reduce", peer=None, device="cpu"):
    call = {"device": device, "number": number, "kind": kind, "call": f"{kind}()", "bytes": 4}
    return call | {"peer": peer, "tag": 0, "began_us": began, "ended_us": ended}


def _file(folder, rank, calls, size=2, group=None, **head):
    begun = max((it["number"] for it in calls if it["peer"] is None), default=0)
    record = _record(rank, "", "", None, 0) | head
    record["groups"][0] |= {"global_ranks": list(range(size)), "operations": calls}
    record["groups"][0] |= {"collectives": {"cpu": begun, "gpu": 0}, **(group or {})}
    path = folder / f"rsccl-{record['host']}-{record['pid']}.json"
    path.write_text(json.dumps(record))
    return path


def test_the_job_is_named_and_dated_and_said_to_have_ended(launch, traces, trace):
    ranks = launch(2)
    ranks.run(caught, _unlike)
    ranks.run(destroy)
    text = trace()
    assert f"global rank 0 was pid {ranks.pids[0]} on {socket.gethostname()}." in text
    assert re.search(r"It last wrote at 2\d{3}-[\d :-]+ \S+ \(\d+ seconds? ago\)", text)
    assert "It is still running" in text
    ranks.kill()
    launch(2)
    text = trace()
    assert "It has ended on this host" in text and "Another job is running here" in text


def test_a_process_with_the_pid_of_an_old_job_is_not_that_job(tmp_path, trace):
    written = int((time.time() - 3.5 * 86400) * 1e6)
    _file(tmp_path, 0, [], host=socket.gethostname(), pid=os.getpid(), written_us=written)
    text = trace(tmp_path)
    assert "(3 days ago)" in text and "It has ended on this host" in text


def _unlike_in_a_group(me):
    all_reduce(me, 8 + me.rank, "doomed")


def test_a_failure_that_the_job_survived_is_not_its_cause(launch, trace):
    ranks = launch(2)
    ranks.run(new_group, "doomed", [0, 1])
    ranks.run(caught, _unlike_in_a_group)
    ranks.run(barrier)
    ranks.run(caught, _unlike)
    ranks.run(_dump)
    _, earlier, latest = trace().split("\n\n")
    assert earlier.startswith("Earlier, the job went on") and "1008" not in earlier
    assert "9 x float32" in earlier and "9 x float32" not in latest
    assert latest.count("1008 x float32") == 2


@pytest.mark.parametrize(
    ("kinds", "peers"), [(["barrier"] * 2, [None] * 2), (["send", "recv"], [1, 0])]
)
def test_a_stall_that_ended_is_not_taken_for_the_present_one(tmp_path, trace, kinds, peers):
    _file(tmp_path, 0, [_call(1, 1, None, kinds[0], peers[0])])
    later = [_call(n, n, None if n == 3 else n, kinds[1], peers[1]) for n in (1, 2, 3)]
    _file(tmp_path, 1, later)
    assert "() #3: rank 1 waited, and rank 0 left only an older record." in trace(tmp_path)


def test_a_receive_that_overtook_another_outdates_nobody(tmp_path, trace):
    _file(tmp_path, 0, [_call(1, kind="send", peer=1)])
    _file(tmp_path, 1, [_call(1, 1, None, "recv", 0), _call(2, 2, 3, "recv", 0)])
    assert "recv() #1: rank 1 waited, and rank 0 never answered it" in trace(tmp_path)


def test_a_group_is_named_by_its_description_too(tmp_path, trace):
    _file(tmp_path, 0, [_call(1, ended=None)], group={"name": "17", "description": "experts"})
    text = trace(tmp_path, "--timeline", tmp_path / "timeline.json")
    assert "Group 17 (experts) parted" in text
    assert "group 17 (experts), CPU" in (tmp_path / "timeline.json").read_text()


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path, monkeypatch):
    _file(tmp_path, 0, [_call(1, ended=None)], group={"description": "tête"})
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert _cli.main(["trace", str(tmp_path)]) == 0
    assert rb"Group pp (t\xeate) parted" in terminal.detach().getvalue()


def test_a_wait_for_a_waiting_rank_is_only_a_consequence(tmp_path, trace):
    _file(tmp_path, 0, [_call(1, 1, None, "recv", 1)], size=3)
    _file(tmp_path, 1, [_call(1, 2, None, "recv", 2)], size=3)
    assert "rank 1 waited, and rank 2 left no record" in trace(tmp_path)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "it is empty"),
        (b"\0" * 64, "is not an rsccl trace"),
        (b"\xff\xfe{", "is not an rsccl trace"),
        (b"[" * 100_000, "is not an rsccl trace"),
        (b'{"format": "rsccl-trace", "version": 2, "rsccl": "9.0"}', "read it with rsccl 9.0"),
    ],
    ids=["empty", "zeros", "no text", "nested", "version"],
)
def test_a_damaged_file_is_named_and_the_rest_are_read(tmp_path, trace, content, complaint):
    os.utime(_file(tmp_path, 0, [_call(1, ended=None)]), (1, 1))
    (tmp_path / "rsccl-h-1.json").write_bytes(content)
    (tmp_path / "rsccl-h-2.json").mkdir()
    text = trace(tmp_path)
    assert re.search(rf"skipped {tmp_path}/rsccl-h-1.json, which .*{complaint}", text)
    assert "rsccl-h-2.json, which cannot be read" in text
    assert "1 of 2 ranks" in text and "rank 0 waited, and rank 1 left no record" in text
    assert "A skipped file is newer than these records" in text


def _places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _places(value[key], (*path, key))


@pytest.mark.parametrize(
    "wrong", [None, True, -7, 2, 1.5, 10**30, float("nan"), "x", "\ud800", [], [1], {}], ids=ascii
)
def test_no_field_gives_a_traceback(tmp_path, trace, wrong):
    calls = [_call(1), _call(1, 3, None, "send", 0, "gpu")]
    _file(tmp_path, 0, [_call(1), _call(1, 3, None, "recv", 1, "gpu")])
    path = _file(tmp_path, 1, calls, group={"failure": {"message": "m"}, "failed_us": 4})
    sound = path.read_text()
    for *parents, last in filter(None, _places(json.loads(sound))):
        record = inner = json.loads(sound)
        for key in parents:
            inner = inner[key]
        is_other_type = None not in (inner[last], wrong) and type(inner[last]) is not type(wrong)
        inner[last] = wrong
        path.write_text(json.dumps(record))
        text = trace(tmp_path, "--timeline", tmp_path / "timeline.json")
        if is_other_type:
            assert f"skipped {path}" in text, (parents, last)


def test_a_wrong_field_is_named_with_its_value(tmp_path, trace):
    _file(tmp_path, 0, [_call(1), _call(2, began="noon")])
    assert "groups[0].operations[1].began_us is 'noon', but should be a whole number" in trace(
        tmp_path, status=2
    )


def test_a_copy_of_a_file_counts_once_and_no_trace_is_overwritten(tmp_path, trace):
    path = _file(tmp_path, 0, [_call(1)])
    (tmp_path / "rsccl-h-0 (1).json").write_text(saved := path.read_text())
    assert "Read the records of 1 of 2 ranks." in trace(tmp_path)
    assert "is a trace" in trace(tmp_path, "--timeline", path, status=2)
    assert path.read_text() == saved


@pytest.mark.parametrize(
    ("late_us", "verdict"),
    [
        ([900] * 100, "No rank is clearly slower"),
        ([1_500], "No rank is clearly slower"),
        ([50_000, -50_000], "No rank is clearly slower"),
        (
            [20_000, 900, -3_000],
            "The slowest is global rank 1: it came last to 2 of 3 collectives, and kept the others "
            "waiting for 0.020 s.",
        ),
    ],
)
def test_only_a_real_delay_makes_a_rank_the_slowest(tmp_path, trace, late_us, verdict):
    for rank in (0, 1):
        calls = [
            _call(n, n * 10**6 + rank * late, n * 10**6 + 10**5)
            for n, late in enumerate(late_us, 1)
        ]
        _file(tmp_path, rank, calls)
    assert verdict in trace(tmp_path)


def test_many_unfinished_calls_in_a_large_group_each_get_a_row(tmp_path, trace):
    # Work for each pair of calls, or for each call and rank, would take minutes here.
    _file(tmp_path, 0, [_call(n, n, None) for n in range(1, 30_001)], 100_000, written_us=10**6)
    text = trace(tmp_path, "--timeline", tmp_path / "timeline.json")
    assert "all_reduce() #1: rank 0 waited, and ranks 1-99999 left no record" in text
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    assert len({event["tid"] for event in events if event["ph"] == "X"}) == 30_000


def test_a_directory_that_cannot_be_written_does_not_mask_the_failure(launch, tmp_path):
    (tmp_path / "file").touch()
    ranks = launch(2, env={"RSCCL_TRACE_DIR": str(tmp_path / "file/traces")})
    assert all(outcome.type is OSError for outcome in ranks.run(caught, _dump))
    assert all("1008" in outcome.message for outcome in ranks.run(caught, _unlike))
    ranks.run(destroy)
    eventually(lambda: "could not be recorded" in ranks.output(0))
