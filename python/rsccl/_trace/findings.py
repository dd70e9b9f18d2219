"""Where the ranks of a job parted, and which is the slowest."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from rsccl._trace.records import Group, Job, Member, Operation

# No rank finishes these before all have begun.
SYNCHRONIZING = {"all_reduce", "all_gather", "reduce_scatter", "barrier"}
MOST_RUNS = 12
# Ranks that arrive this close together came at the same time, as far as a scheduler can tell.
JITTER_US = 1_000
# The slowest rank has cost the others at least this much more than any other rank has.
LEAST_LEAD_US = 10_000

Parting = tuple[int, str]
"""When it happened, and a sentence."""
Wait = tuple[int, Operation]
"""A rank, and a call of its that never finished."""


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
                    if last - before > JITTER_US:
                        delay_us[group.global_ranks[rank]] += last - before
                    times_last[group.global_ranks[rank]] += 1
    if not times_last:
        return None
    (rank, delay), (_, next_delay), *_ = [*delay_us.most_common(2), (0, 0), (0, 0)]
    if delay - next_delay < LEAST_LEAD_US:
        return "No rank is clearly slower than the others."
    return (
        f"The slowest is global rank {rank}: it came last to {times_last[rank]} of "
        f"{times_last.total()} collectives, and kept the others waiting for {delay / 1e6:.3f} s."
    )


def failure(groups: list[Group]) -> str | None:
    """The message that most ranks have."""
    members = (member for group in groups for member in group.members.values())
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
    outdated = _outdated(group)
    members = {rank: member for rank, member in group.members.items() if rank not in outdated}
    waits = [
        (rank, call)
        for rank, member in members.items()
        for call in member.operations
        if call.ended_us is None
    ]
    if not waits:
        return None
    everyone = set(range(len(group.global_ranks)))
    rank, call = _root_wait(waits, members, everyone)
    alike = {r for r, other in waits if call.is_collective and str(other) == str(call)} or {rank}
    if call.is_collective:
        awaited = {r for r in everyone - {rank} if _begun(members, r, call.device) < call.number}
    else:
        awaited = everyone - {rank} if call.peer is None else {call.peer}
    causes = []
    if behind := sorted(awaited & members.keys()):
        last = members[behind[0]].operations[-1:]
        whose = "its last operation" if len(behind) == 1 else f"rank {behind[0]}'s last operation"
        note = f"{whose} was {last[0]}" if last else "nothing was called there"
        causes.append(f"{_names(group, behind)} never answered it ({note})")
    if old := sorted(awaited & outdated):
        causes.append(f"{_names(group, old)} left only an older record")
    if silent := sorted(awaited - group.members.keys()):
        causes.append(f"{_names(group, silent)} left no record (dead, stopped, or on another host)")
    cause = " and ".join(causes) or "every rank had called it"
    return call.began_us, f"at {call}: {_names(group, sorted(alike))} waited, and {cause}"


def _outdated(group: Group) -> set[int]:
    """The ranks whose record is from an earlier moment: another has finished a call that needed
    more of them than they had recorded. This does not rely on the hosts' clocks."""
    finished: Counter[str] = Counter()
    sent: dict[tuple[int, int, str], int] = {}
    received: dict[tuple[int, int, str], int] = {}
    # Tags let a receive finish before an earlier one, so only those before a gap prove a send.
    gaps = set()
    for rank, member in group.members.items():
        for call in member.operations:
            if call.peer is not None and call.kind == "send":
                sent[rank, call.peer, call.device] = call.number
            elif call.peer is not None and call.kind == "recv":
                pair = (call.peer, rank, call.device)
                if call.ended_us is None:
                    gaps.add(pair)
                elif pair not in gaps:
                    received[pair] = call.number
            elif call.kind in SYNCHRONIZING and call.ended_us is not None:
                finished[call.device] = max(finished[call.device], call.number)
    return {pair[0] for pair, number in sent.items() if number < received.get(pair, 0)} | {
        rank
        for rank, member in group.members.items()
        if any(member.collectives[device] < number for device, number in finished.items())
    }


def _root_wait(waits: list[Wait], members: dict[int, Member], everyone: set[int]) -> Wait:
    """The first wait for a rank that is not itself waiting. The others are only consequences."""
    idle = everyone - {rank for rank, _ in waits}
    begun_by_all = {
        device: min((_begun(members, rank, device) for rank in idle), default=math.inf)
        for device in {call.device for _, call in waits}
    }

    def is_consequence(call: Operation) -> bool:
        if call.is_collective:
            return call.number <= begun_by_all[call.device]
        return not idle if call.peer is None else call.peer not in idle

    return min(waits, key=lambda wait: (is_consequence(wait[1]), wait[1].began_us, wait[0]))


def _begun(members: dict[int, Member], rank: int, device: str) -> int:
    """How many collectives `rank` is known to have begun."""
    return members[rank].collectives[device] if rank in members else 0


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
