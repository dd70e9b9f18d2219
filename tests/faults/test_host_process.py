"""The process around a group cannot break it: not its streams, signals, threads, limits or exit."""

import contextlib
import ctypes
import os
import resource
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import rsccl
from faults.common import (
    PROMPT,
    all_reduce,
    barrier,
    caught,
    during_the_next_wait,
    eventually,
    new_group,
    press_ctrl_c,
    set_timeout,
    wait_of_all_reduce,
)


def _close_standard_streams(me):
    for descriptor in range(3):
        os.close(descriptor)


def _standard_streams_after_use(me):
    all_reduce(me)
    for work in dist.isend(torch.ones(1), 1 - me.rank), dist.irecv(torch.ones(1), 1 - me.rank):
        work.wait()
    new_group(me, "later", [0, 1])
    all_reduce(me, group="later")
    return {os.path.realpath(f"/proc/self/fd/{descriptor}") for descriptor in range(3)}


def test_no_descriptor_takes_the_number_of_a_closed_standard_stream(launch, layout):
    ranks = launch(2, env=layout)
    ranks.run(_close_standard_streams)
    assert ranks.run(_standard_streams_after_use) == [{"/dev/null"}] * 2


def _spoil_stderr(me, how):
    reading, writing = os.pipe()
    if how == "full":
        os.set_blocking(writing, False)
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(writing, bytes(4096))
        os.set_blocking(writing, True)
    else:
        os.close(reading)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL if how == "fatal" else signal.SIG_IGN)
    os.dup2(writing, 2)


@pytest.mark.parametrize("how", ["broken", "fatal", "full"])
def test_a_warning_that_cannot_be_written_stops_nothing(launch, how):
    ranks = launch(2)
    ranks.run(_spoil_stderr, how, on=[0])
    ranks.run(set_timeout, 5)
    ranks.start(all_reduce, on=[0])
    time.sleep(2.9)  # The warning comes at half the timeout.
    assert ranks.run(all_reduce, on=[1]) + ranks.results(on=[0]) == [2, 2]
    ranks.run(new_group, "later", [0, 1], timeout=PROMPT)
    assert ranks.run(all_reduce, 4, "later") == [2, 2]


def _sum_with_a_signal(me, is_async, sign):
    def handle(*_):
        sign.touch()
        handled.append(dist.barrier())

    handled, total = [], torch.ones(1 << 20)
    signal.signal(signal.SIGINT, handle)
    if me.rank == 1:
        eventually(sign.exists)
    wait = wait_of_all_reduce(total, is_async)
    if me.rank == 0:
        during_the_next_wait(press_ctrl_c)
    wait()
    if me.rank == 1:
        signal.raise_signal(signal.SIGINT)
    return total.unique().item(), len(handled)


def test_a_sigint_handler_may_call_the_group_during_a_call(launch, layout, tmp_path):
    ranks = launch(2, env=layout)
    for is_async in (False, True):
        sign = tmp_path / f"handling {is_async}"
        assert ranks.run(_sum_with_a_signal, is_async, sign, timeout=PROMPT) == [(2, 1)] * 2


def _sum_beside_a_thread_that_holds_the_gil(me, sign):
    def hold():
        sign.touch()
        ctypes.PyDLL(None).sleep(3)

    wait = wait_of_all_reduce(total := torch.ones(1 << 20), is_async=False)
    if me.rank == 0:
        during_the_next_wait(hold)
    else:
        eventually(sign.exists)
        time.sleep(0.3)
    wait()
    return total.unique().item()


def test_data_moves_while_another_thread_holds_the_gil(launch, layout, tmp_path):
    ranks = launch(2, env=layout)
    ranks.run(set_timeout, 2)
    assert ranks.run(_sum_beside_a_thread_that_holds_the_gil, tmp_path / "holding") == [2, 2]


def _ticks_while_dropping_a_communicator(me):
    """Closing gives the receive a second, and other threads run meanwhile."""
    comm = rsccl.Communicator.from_store(dist.HashStore(), 0, 1)
    comm.recv(torch.empty(1), 0, async_op=True)
    held, ticks = [comm], 0
    del comm
    (dropping := threading.Thread(target=held.clear)).start()
    while dropping.is_alive():
        time.sleep(0.01)
        ticks += 1
    return ticks


def test_dropping_an_open_communicator_lets_other_threads_run(ranks):
    assert min(ranks(2).run(_ticks_while_dropping_a_communicator)) > 10


def _leave_a_slow_callback(me, folder):
    def callback(_):
        began = time.monotonic()
        while time.monotonic() < began + 3:
            time.sleep(0.01)
        (folder / "finished").touch()

    work = dist.irecv(torch.empty(1), 1) if me.rank == 0 else None
    if work:
        work.get_future().then(callback)
    dist.barrier()
    if not work:
        dist.send(torch.ones(1), 0)


def test_exit_waits_for_a_slow_callback(launch, tmp_path):
    ranks = launch(2, fresh=True)
    ranks.run(_leave_a_slow_callback, tmp_path)
    assert ranks.leave() == [0, 0]
    assert (tmp_path / "finished").exists()


def _use_a_subgroup_with(me, free):
    """Rank 1 has only so many descriptors left."""
    limits, taken = resource.getrlimit(resource.RLIMIT_NOFILE), []
    if me.rank == 1:
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(free):
            os.close(taken.pop())
    try:
        new_group(me, "scarce", [0, 1, 2])
        assert all_reduce(me, group="scarce") == 3
        dist.all_to_all_single(torch.empty(3), torch.ones(3), group=me.state["scarce"])
        # A rank that has heard from both peers finishes, even if those cannot reach each other.
        dist.barrier(me.state["scarce"])
    finally:
        for descriptor in taken:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_running_out_of_descriptors_is_a_prompt_error_that_names_the_limit(launch, layout):
    ranks = launch(3, env=layout)
    ranks.run(barrier)
    for free in range(10):
        outcomes = ranks.run(caught, _use_a_subgroup_with, free, timeout=PROMPT)
        if not any(outcomes):
            assert free > 0
            return
        for outcome in outcomes:
            assert "at its limit of 200; raise it with `ulimit -n`" in outcome.message, outcome
    pytest.fail("ten descriptors are enough")


def _paths(me, value, home):
    os.environ.update(HOME=home, TMPDIR=home, RSCCL_TRACE_DIR=value, RSCCL_TUNING_FILE=value)
    os.environ.pop("XDG_CACHE_HOME", None)
    os.chdir(home)
    return (
        Path(rsccl.dump_trace()).parent,
        Path(rsccl.dump_trace(value)).parent,
        rsccl._native.tuning_file(),
    )


def test_a_path_may_start_with_a_tilde_and_a_blank_one_is_the_default(launch, tmp_path):
    ranks, private = launch(1), tmp_path / f"rsccl-traces-{os.geteuid()}"
    assert ranks.run(_paths, "~/a", str(tmp_path)) == [(tmp_path / "a",) * 3]
    default_table = tmp_path / ".cache/rsccl/tuning.json"
    assert ranks.run(_paths, " ", str(tmp_path)) == [(private, private, default_table)]
