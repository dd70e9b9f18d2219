"""`rsccl status`, asked of real jobs."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch.distributed as dist

from faults.common import all_reduce, barrier, caught, eventually
from faults.hangs import line, states, status, step
from harness.commands import python
from rsccl._status import ranks as finder

NOBODY = 65534


def _summary(pid):
    return [(it["ranks"], it["state"], it["waiting_for"]) for it in states(pid)]


def test_a_stopped_rank_is_named_at_once_and_like_ranks_fold(launch):
    ranks = launch(4)
    ranks.run(barrier)
    time.sleep(0.1)
    os.kill(ranks.pids[0], signal.SIGSTOP)
    ranks.start(step)
    expected = [([0], "stopped", []), ([1, 2, 3], "waiting", [0])]
    eventually(lambda: _summary(ranks.pids[2]) == expected)

    def ask():
        began = time.monotonic()
        # The stopped rank cannot answer, so another of its job is asked.
        text = status(ranks.pids[0]).stdout
        return time.monotonic() - began, text

    # The promise is 2 s. The best of three keeps a loaded machine from breaking it.
    seconds, text = min(ask() for _ in range(3))
    assert seconds < 2
    assert "rank 0: stopped (by a signal or a debugger); HOLDS UP OTHERS" in text
    assert "ranks 1-3: waiting for rank 0" in text and line("waits") in text
    os.kill(ranks.pids[0], signal.SIGCONT)
    ranks.results()
    assert _summary(ranks.pids[0])[0][1] == "running"
    assert [ranks.output(rank) for rank in range(4)] == [""] * 4


def _make_pairs(me):
    for pair in [0, 1], [2, 3]:
        group = dist.new_group(pair, group_desc="pair")
        if me.rank in pair:
            me.state["pair"] = group


def _train(me):
    for _ in range(8):
        time.sleep(0.05 * (me.rank == 3))
        all_reduce(me, group="pair")


def test_subgroups_are_followed_and_the_slow_rank_is_found(launch):
    ranks = launch(4)
    ranks.run(_make_pairs)
    ranks.run(_train)
    answer = json.loads(status(ranks.pids[0], "--json").stdout)
    assert (answer["format"], answer["version"], answer["size"]) == ("rsccl-status", 1, 4)
    slowest = answer["usually_last"][0]
    assert (slowest["rank"], slowest["group"]) == (3, "2 (pair)")
    assert "usually last in group 2 (pair): rank 3, by " in status(ranks.pids[0]).stdout

    ranks.start(all_reduce, 4, "pair", on=[0, 2])
    expected = [([1, 3], "running", []), ([0, 2], "waiting", [1, 3])]
    eventually(lambda: _summary(ranks.pids[0]) == expected)


def test_jobs_are_listed_and_one_is_watched_until_it_ends(launch):
    first, second = launch(2), launch(3)
    # This process has started both.
    for args in [], [os.getpid()]:
        jobs = json.loads(status(*args, "--json").stdout)["jobs"]
        listed = [(job["size"], job["pids"]) for job in jobs]
        assert (2, sorted(first.pids)) in listed and (3, sorted(second.pids)) in listed
    eventually(lambda: str(second.pids[0]) in status().stdout.split())

    command = [sys.executable, "-m", "rsccl", "status", "--watch", "--json", "--interval=0.1"]
    with subprocess.Popen([*command, str(first.pids[1])], stdout=subprocess.PIPE) as watcher:
        try:
            assert json.loads(watcher.stdout.readline())["states"][0]["last_call"] is None
            first.run(barrier)
            eventually(lambda: b"barrier() #1" in watcher.stdout.readline())
            first.kill()
            watcher.communicate(timeout=10)
            assert watcher.returncode == 0
        finally:
            watcher.kill()


def _init(me):
    me.init()


def test_a_rank_in_set_up_says_whom_it_lacks(launch):
    ranks = launch(3, backend=None)
    ranks.start(caught, _init, on=[0, 1])
    phrase = "at least rank 2 has not joined"
    eventually(lambda: phrase in status(ranks.pids[0], check=False).stdout)


@pytest.mark.parametrize(
    ("args", "phrase"),
    [
        ([2**22 + 1], "there is no process"),
        (["--interval=nan"], "not a number of seconds"),
        (["rank0"], "invalid int value"),
    ],
)
def test_bad_arguments_are_refused(args, phrase):
    done = status(*args, check=False)
    assert done.returncode != 0 and phrase in done.stderr and done.stdout == ""


def test_a_process_without_a_group_is_refused_and_torch_is_not_loaded():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as idle:
        done = python("-X", "importtime", "-m", "rsccl", "status", idle.pid, check=False)
    assert done.returncode == 1 and "is in no rsccl group" in done.stderr
    assert " torch\n" not in done.stderr


def _greeting_for(me, path, user):
    """What the socket tells `user`, who gets past the file system by root's help."""
    file = os.open(path, os.O_PATH)
    os.chmod(path, 0o777)
    os.seteuid(user)
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(10)
            connection.connect(f"/proc/self/fd/{file}")
            return connection.recv(1000)
    finally:
        os.seteuid(0)


def test_only_the_jobs_user_is_answered(launch):
    if os.geteuid() != 0:
        pytest.skip("needs root, to become another user")
    job, stranger = launch(2), launch(1, backend=None)
    path = finder.sockets()[job.pids[0]]
    assert b'"size":2' in stranger.run(_greeting_for, path, 0)[0]
    assert stranger.run(_greeting_for, path, NOBODY) == [b""]


def _forked_child(me):
    if (pid := os.fork()) == 0:
        time.sleep(30)
        os._exit(0)
    return pid


def test_rude_clients_and_forked_children_disturb_nothing(launch):
    ranks = launch(2)
    [child] = ranks.run(_forked_child, on=[0])
    try:
        eventually(lambda: child not in finder.sockets())
    finally:
        os.kill(child, signal.SIGKILL)
    path = finder.sockets()[ranks.pids[0]]
    for words in [b"", b"?", b"\xff" * 4096] * 10:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(path)
            with contextlib.suppress(ConnectionError):
                connection.send(words)
    assert ranks.run(all_reduce) == [2, 2]
    eventually(lambda: "ranks 0, 1: not waiting" in status(ranks.pids[0], check=False).stdout)
