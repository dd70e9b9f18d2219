"""Seeded faults at random points of random programs.

    CHAOS_FAULTS=1000 pytest tests/faults/test_chaos.py -n 4 -rP

Fault n is the same in every run, but for the instant at which a signal lands.
"""

import dataclasses
import itertools
import os
import random
import re
import signal
import time

import pytest
import torch
import torch.distributed as dist

from faults.common import LAYOUTS, PROMPT, caught, excess, expect, holdings, set_timeout
from faults.workload import COLLECTIVES, KINDS, Step, perform
from rsccl import _launcher

FAULTS = int(os.environ.get("CHAOS_FAULTS", "24"))
BATCH = 50
MOST_RANKS = 5
KINDS_OF_FAULT = ["kill", "stop", "idle", "skip", "mismatch", "leave"]
# For the faults that only a timeout can show. The others must not need one.
SHORT_TIMEOUT = 2
LONGEST = 45


@dataclasses.dataclass
class Trial:
    seed: int
    fault: str
    size: int
    layout: str
    victim: int
    steps: list[Step] = dataclasses.field(repr=False)
    at: int
    """The step at which the victim goes wrong, unless a signal does it."""
    delay: float
    instead: Step

    @classmethod
    def of(cls, seed):
        rng = random.Random(seed)
        fault, size = KINDS_OF_FAULT[seed % len(KINDS_OF_FAULT)], rng.randint(2, MOST_RANKS)
        at = rng.randrange(12)
        kinds = [rng.choice(KINDS) for _ in range(14)] + ["all_reduce"]
        if fault == "skip":
            # Skipping one of two equal calls is no fault that anybody could see.
            kinds[at : at + 2] = rng.sample(COLLECTIVES, 2)
        counts = [rng.choice([1, 300, 20_000, 300_000]) + index for index in range(len(kinds))]
        steps = [
            Step(kind, count, is_async=rng.random() < 0.3, root=rng.randrange(size))
            for kind, count in zip(kinds, counts, strict=True)
        ]
        layout, victim = rng.choice(list(LAYOUTS)), rng.randrange(size)
        instead = _altered(steps[at], size, rng)
        return cls(seed, fault, size, layout, victim, steps, at, rng.uniform(0, 0.05), instead)


def _altered(step, size, rng):
    changes = [] if step.kind == "barrier" else [{"count": step.count + 8}]
    if step.kind in COLLECTIVES:
        changes.append({"kind": rng.choice([it for it in COLLECTIVES if it != step.kind])})
    if step.kind not in ("barrier", "ring"):
        changes.append({"dtype": torch.int32})
    if step.kind == "all_reduce":
        changes.append({"takes_maximum": True})
    if step.kind == "broadcast":
        changes.append({"root": (step.root + 1) % size})
    return dataclasses.replace(step, **rng.choice(changes))


def _join(me, rank, trial, port):
    me.rank = rank
    os.environ.update(
        _launcher.rank_environment(rank, trial.size, port) | LAYOUTS[trial.layout](rank)
    )
    me.cached("baseline", lambda: holdings(me))
    me.init()
    if trial.fault == "stop":
        set_timeout(me, SHORT_TIMEOUT)


def _program(me, trial):
    for index, step in enumerate(itertools.cycle(trial.steps)):
        if trial.fault == "idle" and index == trial.at:
            # On a loaded machine an earlier step could run out of a short timeout.
            dist.barrier()
            set_timeout(me, SHORT_TIMEOUT)
        if me.rank == trial.victim and index == trial.at:
            me.state["went wrong"] = time.monotonic()
            if trial.fault in ("idle", "leave"):
                return
            if trial.fault == "skip":
                continue
            if trial.fault == "mismatch":
                perform(trial.instead, index, me.rank, trial.size)
                raise AssertionError(f"{trial.instead} went through in place of {step}")
        perform(step, index, me.rank, trial.size)


def _play(me, trial):
    outcome = caught(me, _program, trial)
    if outcome is not None or trial.fault == "leave":
        dist.destroy_process_group()
    return outcome, me.state.get("went wrong")


def _clean_up(me):
    if dist.is_initialized():
        dist.destroy_process_group()
    return excess(me, me.state["baseline"])


def _check_blame(trial, pid, outcomes):
    victim = f"rank {trial.victim}, pid {pid} on "
    if trial.fault in ("skip", "mismatch"):
        expect(outcomes, "ranks disagree", f"rank {trial.victim}", within=LONGEST)
        return
    expect(outcomes, within=LONGEST)
    state = {"kill": "died", "stop": "is stopped", "idle": "is alive[;,] (its|and has called)"}
    for message in (outcome.message for outcome in outcomes):
        # The first process that a message names is the one that it blames.
        first = re.search(r"rank \d+, pid .*", message)
        assert first and re.match(f"{victim}.*, {state.get(trial.fault, 'left')}", first[0]), (
            message
        )
        assert "Likewise" not in first[0], message


def _results(processes):
    return [process.results(timeout=LONGEST)[0] for process in processes]


def _run(processes, trial, port):
    """Returns how long the last rank took to raise."""
    victim = processes[trial.victim]
    [pid], others = victim.pids, [process for process in processes if process is not victim]
    for rank, process in enumerate(processes):
        process.start(_join, rank, trial, port)
    _results(processes)
    for process in processes:
        process.start(_play, trial)
    if trial.fault in ("kill", "stop"):
        time.sleep(trial.delay)
        struck = time.monotonic()
        os.kill(pid, signal.SIGKILL if trial.fault == "kill" else signal.SIGSTOP)
    outcomes = [outcome for outcome, _ in _results(others)]
    last = max(outcome.at for outcome in outcomes)
    if trial.fault != "kill":
        os.kill(pid, signal.SIGCONT)
        [(own, went_wrong)] = _results([victim])
        struck = struck if trial.fault == "stop" else went_wrong
        outcomes += [] if trial.fault in ("idle", "leave") else [own]
    _check_blame(trial, pid, outcomes)
    assert last - struck < PROMPT
    for process in others if trial.fault == "kill" else processes:
        assert process.run(_clean_up, timeout=LONGEST) == [{}]
    return last - struck


@pytest.mark.parametrize("first", range(0, FAULTS, BATCH))
def test_no_hang_no_wrong_value_no_wrong_blame_and_nothing_left(launch, first):
    """Survivors go on to the next fault, and the store keeps every old key."""
    store, processes = _launcher.serve_store(), []
    seconds = {fault: [] for fault in KINDS_OF_FAULT}
    for trial in map(Trial.of, range(first, min(first + BATCH, FAULTS))):
        processes += [launch(1, backend=None) for _ in range(trial.size - len(processes))]
        try:
            seconds[trial.fault].append(_run(processes[: trial.size], trial, store.port))
        except Exception as error:
            raise AssertionError(f"{trial} at {trial.steps[trial.at]}") from error
        if trial.fault == "kill":
            del processes[trial.victim]
    for fault, times in seconds.items():
        print(f"{fault}: seconds until all had raised:", *(f"{time:.3f}" for time in sorted(times)))
