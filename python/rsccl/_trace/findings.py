"""Where the ranks of a job parted, and which is the slowest."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from rsccl._trace.records import Group, Job, Operation

# No rank finishes these before all have begun.
SYNCHRONIZING = {"all_reduce", "all_gather", "reduce_scatter", "barrier"}
MOST_RUNS = 12

Parting = tuple[int, str]
"""When it happened, and a sentence."""


def parting(group: Group) -> Parting | None:
    """The first disagreement in `group`, or else the first call that never finished."""
    mismatches = itertools.chain(_unlike_collectives(group), _unlike_transfers(group))
    found = min(mismatches, default=None) or _first_wait(group)
    return found and (found[0], f"Group {group.name} parted {found[1]}.")


def slowest(job: Job) -> str | None:
    delay_us: Counter[int] = Counter()
    times_last: Counter[int] = Counter()
    for group in job.groups:
        for calls in _collectives(group):
            if len(calls) > 1 and len(calls) == len(group.members):
                arrivals = [(_arrival(call), rank) for rank, call in calls.items()]
                known = sorted((time, rank) for time, rank in arrivals if time is not None)
                if len(known) == len(calls):
                    (before, _), (last, rank) = known[-2:]
                    delay_us[group.global_ranks[rank]] += last - before
                    times_last[group.global_ranks[rank]] += 1
    if not times_last:
        return None
    [(rank, delay)] = delay_us.most_common(1)
    return (
        f"The slowest is global rank {rank}: it came last to {times_last[rank]} of "
        f"{times_last.total()} collectives, and kept the others waiting for {delay / 1e6:.3f} s."
    )


def failure(job: Job) -> str | None:
    """The message that most ranks have."""
    members = (member for group in job.groups for member in group.members.values())
    messages = Counter(member.failure for member in members if member.failure)
    return max(messages, key=messages.__getitem__, default=None)


def _arrival(call: Operation) -> int | None:
    if call.device == "gpu":
        # The host sees only when it queued the call, so this trusts the hosts' clocks.
        return call.began_us
    # All ranks leave together, so the shortest stay began last, whatever the clocks say.
    if call.ended_us is not None and call.kind in SYNCHRONIZING:
        return call.began_us - call.ended_us
    return None


def _collectives(group: Group) -> Iterable[dict[int, Operation]]:
    """For each collective, the ranks that have it on record."""
    calls: dict[tuple[str, int], dict[int, Operation]] = defaultdict(dict)
    for rank, member in sorted(group.members.items()):
        for call in member.operations:
            if call.is_collective:
                calls[call.device, call.number][rank] = call
    return calls.values()


def _unlike_collectives(group: Group) -> Iterator[Parting]:
    for calls in _collectives(group):
        sides = defaultdict(list)
        for rank, call in calls.items():
            sides[call.call].append(rank)
        if len(sides) > 1:
            first = min(calls.values(), key=lambda call: call.began_us)
            most_first = sorted(sides.items(), key=lambda side: -len(side[1]))
            said = [f"{_names(group, ranks)} called {call}" for call, ranks in most_first]
            place = f"{first.device.upper()} collective #{first.number}"
            yield first.began_us, f"at {place}: {said[0]}, but {' and '.join(said[1:4])}"


def _unlike_transfers(group: Group) -> Iterator[Parting]:
    """NCCL pairs sends with receives in order. On the CPU, tags may pair them otherwise."""
    calls = {
        (rank, call.peer, call.kind, call.number): call
        for rank, member in group.members.items()
        for call in member.operations
        if call.device == "gpu" and not call.is_collective
    }
    for (rank, peer, kind, number), send in calls.items():
        if kind == "send" and peer is not None:
            recv = calls.get((peer, rank, "recv", number))
            if recv and (recv.bytes, recv.tag) != (send.bytes, send.tag):
                sender, receiver = _names(group, [rank]), _names(group, [peer])
                yield send.began_us, f"where {sender} called {send}, but {receiver} called {recv}"


def _first_wait(group: Group) -> Parting | None:
    waits = [
        (rank, call)
        for rank, member in group.members.items()
        for call in member.operations
        if call.ended_us is None
    ]
    if not waits:
        return None
    waiting = {rank for rank, _ in waits}
    # A wait for a rank that is itself waiting is only a consequence.
    rank, call = min(
        waits, key=lambda wait: (_awaited(group, *wait) <= waiting, wait[1].began_us, wait[0])
    )
    alike = [r for r, other in waits if call.is_collective and str(other) == str(call)] or [rank]
    awaited = _awaited(group, rank, call)
    causes = []
    if behind := sorted(awaited & group.members.keys()):
        last = group.members[behind[0]].operations[-1:]
        whose = "its last operation" if len(behind) == 1 else f"rank {behind[0]}'s last operation"
        note = f"{whose} was {last[0]}" if last else "nothing was called there"
        causes.append(f"{_names(group, behind)} never answered it ({note})")
    if silent := sorted(awaited - group.members.keys()):
        causes.append(f"{_names(group, silent)} left no record (dead, stopped, or on another host)")
    cause = " and ".join(causes) or "every rank had called it"
    return call.began_us, f"at {call}: {_names(group, sorted(alike))} waited, and {cause}"


def _awaited(group: Group, rank: int, call: Operation) -> set[int]:
    others = set(range(len(group.global_ranks))) - {rank}
    if not call.is_collective:
        return others if call.peer is None else {call.peer}
    return others - {
        r for r, member in group.members.items() if member.collectives[call.device] >= call.number
    }


def _names(group: Group, ranks: list[int]) -> str:
    global_ranks = sorted(group.global_ranks[rank] for rank in ranks)
    return _list(ranks) + ("" if global_ranks == ranks else f" (global {_list(global_ranks)})")


def _list(ranks: list[int]) -> str:
    grouped = itertools.groupby(enumerate(ranks), key=lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in run] for _, run in grouped]
    texts = [f"{r[0]}-{r[-1]}" if len(r) > 2 else ", ".join(map(str, r)) for r in runs[:MOST_RUNS]]
    more = sum(map(len, runs[MOST_RUNS:]))
    noun = "rank" if len(ranks) == 1 else "ranks"
    return f"{noun} {', '.join(texts)}" + (f" and {more} more" if more else "")
