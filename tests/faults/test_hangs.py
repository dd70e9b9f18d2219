"""A stalled job leads to the line at fault: in its warning, its timeout and `rsccl status`."""

import json
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from faults import hangs
from faults.common import all_reduce, barrier, caught, eventually, expect, new_group, set_timeout
from faults.hangs import line, status
from faults.namespaces import address, wire


def _init_across_hosts(me):
    store = dist.TCPStore(address(0, 4), 29500, is_master=me.rank == 0, wait_for_workers=False)
    me.init(store=store, rank=me.rank, world_size=me.size)


def _shows(text, phrases):
    places = [text.find(phrase) for phrase in phrases]
    assert -1 not in places and places == sorted(places), text
    assert "hunter2" not in text


def _status_with(pid, phrases):
    """The first answer that has all of `phrases`, or else the last one before any timeout."""
    deadline = time.monotonic() + 3
    while True:
        text = status(pid).stdout
        if all(phrase in text for phrase in phrases) or time.monotonic() > deadline:
            return text


def _start(launch, hosts):
    ranks = launch(2, backend="rsccl" if hosts == 1 else None)
    if hosts == 2:
        wire(ranks)
        ranks.run(_init_across_hosts)
    ranks.run(new_group, "other", [0, 1])
    ranks.run(set_timeout, 6)
    return ranks


@pytest.mark.parametrize("hosts", [1, 2])
def test_the_line_at_fault_is_shown(launch, hosts):
    """The jobs hang side by side, so that their timeouts pass together."""
    jobs = {program: _start(launch, hosts) for program in hangs.SHOWN}
    for program, ranks in jobs.items():
        ranks.start(caught, program)

    for program, ranks in jobs.items():
        stuck = [f"pid {ranks.pids[1]} on ", *hangs.SHOWN[program]]
        waiting = ["rank 0: waiting for rank 1", f"main thread: {line('waits')}"]
        # Through the rank that is stuck, whose GIL may be held.
        text = _status_with(ranks.pids[1], stuck + waiting)
        _shows(text, stuck)
        _shows(text, waiting)

    for program, ranks in jobs.items():
        stack = ["Python stack of rank 1:", *hangs.SHOWN[program]]
        [outcome] = ranks.results(on=[0])
        expect([outcome], "timed out on rank 0")
        _shows(outcome.message, stack)
        _shows(ranks.output(0), ["of its 6.0s on rank 0", *stack, "`rsccl status`"])


def test_a_stall_writes_every_ranks_trace_before_any_failure(launch, traces):
    ranks = launch(2)
    ranks.run(set_timeout, 4)
    ranks.start(all_reduce, on=[0])
    eventually(lambda: len(list(traces.glob("*.json"))) == 2)
    written = [json.loads(path.read_text())["groups"][0] for path in traces.glob("*.json")]
    seen = {(it["rank"], it["failure"], it["collectives"]["cpu"]) for it in written}
    assert seen == {(0, None, 1), (1, None, 0)}


def _described_groups(me):
    brief = timedelta(seconds=1)
    me.state["new"] = dist.new_group(group_desc="tensor_parallel", timeout=me.timeout)
    me.state["split"] = dist.group.WORLD.split_group([0, 1], group_desc="mesh_dp", group_name="s")
    dist.distributed_c10d._register_process_group("s", me.state["split"])
    if me.rank == 0:
        return caught(me, lambda _: dist.new_group(group_desc="experts", timeout=brief))


def _disagree(me, key):
    group = me.state[key]
    for count in (4, 4, 4 + me.rank):
        group.allreduce([torch.ones(count)]).wait()


def _send_too_much(me):
    for count in (4, 4 + me.rank):
        (dist.send if me.rank else dist.recv)(torch.ones(count), 1 - me.rank)
    dist.barrier()


def test_messages_give_a_groups_description_and_a_mismatchs_number(launch):
    ranks = launch(2)
    expect(ranks.run(_described_groups)[:1], "group 2 (experts): set-up timed out")
    expect(ranks.run(caught, _disagree, "new"), "group 1 (tensor_parallel): ", "(collective #3)")
    expect(ranks.run(caught, _disagree, "split"), " (mesh_dp): ranks disagree")
    expect(ranks.run(caught, _send_too_much), "group 0: ranks disagree", "(receive #2)")


def _wait_in_every_way(me):
    """Rank 1 is late for a collective, a receive and a wait with a limit of its own."""
    if me.rank == 1:
        me.state["go"].read_text()
    limited = dist.all_reduce(torch.ones(4), group=me.state["other"], async_op=True)
    transfer = (dist.isend if me.rank else dist.irecv)(torch.ones(4), 1 - me.rank)
    total = torch.ones(4)
    work = dist.all_reduce(total, async_op=True)
    limited.wait(timedelta(seconds=3))
    transfer.wait()
    work.wait()
    return total[0].item()


def _remember(me, key, value):
    me.state[key] = value


def test_a_pause_of_the_whole_job_counts_against_no_timeout(launch, layout, tmp_path):
    ranks = launch(2, env=layout)
    ranks.run(new_group, "other", [0, 1])
    ranks.run(barrier)
    ranks.run(set_timeout, 3)
    os.mkfifo(tmp_path / "go")
    ranks.run(_remember, "go", tmp_path / "go")
    ranks.start(_wait_in_every_way)
    time.sleep(0.2)
    for sign, seconds in (signal.SIGSTOP, 3.2), (signal.SIGCONT, 0.2):
        for pid in ranks.pids:
            os.kill(pid, sign)
        time.sleep(seconds)
    (tmp_path / "go").write_text("")
    assert ranks.results() == [2, 2]
    assert ranks.output(0) + ranks.output(1) == ""
    # Time that the job spends running still counts.
    ranks.run(set_timeout, 0.5)
    expect(ranks.run(caught, all_reduce, on=[0]), "after 500.0ms, waiting for rank 1")
