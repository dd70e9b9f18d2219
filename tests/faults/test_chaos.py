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

from faults.common import LAYOUTS, caught, excess, expect, holdings, set_timeout
from faults.workload import COLLECTIVES, KINDS, Step, perform
from harness import Ranks

FAULTS = int(os.environ.get("CHAOS_FAULTS", "24"))
BATCH = 50
MOST_RANKS = 5
KINDS_OF_FAULT = ["kill", "stop", "idle", "skip", "mismatch", "leave"]
# For the faults that only a timeout can show. The others must not need one.
SHORT_TIMEOUT = 1.5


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


def _join(me, trial):
    os.environ.update(LAYOUTS[trial.layout](me.rank), WORLD_SIZE=str(trial.size))
    me.cached("baseline", lambda: holdings(me))
    me.init()
    if trial.fault in ("stop", "idle"):
        set_timeout(me, SHORT_TIMEOUT)


def _program(me, trial):
    for index, step in enumerate(itertools.cycle(trial.steps)):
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
        expect(outcomes, "ranks disagree", f"rank {trial.victim}")
        return
    expect(outcomes)
    state = {"kill": "died", "stop": "is stopped", "idle": "is alive[;,] (its|and has called)"}
    for message in (outcome.message for outcome in outcomes):
        # The first process that a message names is the one that it blames.
        first = re.search(r"rank \d+, pid .*", message)
        assert first and re.match(f"{victim}.*, {state.get(trial.fault, 'left')}", first[0]), (
            message
        )
        assert "Likewise" not in first[0], message


def _run(ranks, trial):
    """Returns how long the last rank took to raise."""
    members, pid = range(trial.size), ranks.pids[trial.victim]
    others = [rank for rank in members if rank != trial.victim]
    ranks.run(_join, trial, on=members)
    ranks.start(_play, trial, on=members)
    if trial.fault in ("kill", "stop"):
        time.sleep(trial.delay)
        struck = time.monotonic()
        os.kill(pid, signal.SIGKILL if trial.fault == "kill" else signal.SIGSTOP)
    outcomes = [outcome for outcome, _ in ranks.results(on=others, timeout=30)]
    last = max(outcome.at for outcome in outcomes)
    if trial.fault != "kill":
        os.kill(pid, signal.SIGCONT)
        [(own, went_wrong)] = ranks.results(on=[trial.victim], timeout=30)
        struck = struck if trial.fault == "stop" else went_wrong
        outcomes += [] if trial.fault in ("idle", "leave") else [own]
    _check_blame(trial, pid, outcomes)
    alive = others if trial.fault == "kill" else members
    assert ranks.run(_clean_up, on=alive) == [{}] * len(alive)
    return last - struck


@pytest.mark.parametrize("first", range(0, FAULTS, BATCH))
def test_no_hang_no_wrong_value_no_wrong_blame_and_nothing_left(first):
    ranks, seconds = None, {fault: [] for fault in KINDS_OF_FAULT}
    try:
        for trial in map(Trial.of, range(first, min(first + BATCH, FAULTS))):
            ranks = ranks or Ranks(MOST_RANKS, backend=None)
            try:
                seconds[trial.fault].append(_run(ranks, trial))
            except Exception as error:
                raise AssertionError(f"{trial} at {trial.steps[trial.at]}") from error
            if trial.fault == "kill":
                ranks.kill()
                ranks = None
    finally:
        if ranks is not None:
            ranks.kill()
    for fault, times in seconds.items():
        print(f"{fault}: seconds until all had raised:", *(f"{time:.3f}" for time in sorted(times)))
