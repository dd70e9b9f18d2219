"""What the ranks of a job recorded, and how their files are joined."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Operation:
    device: str
    number: int
    kind: str
    call: str
    bytes: int
    peer: int | None
    tag: int
    began_us: int
    ended_us: int | None

    @property
    def is_collective(self) -> bool:
        return self.kind not in ("send", "recv")

    def __str__(self) -> str:
        return f"{'GPU ' if self.device == 'gpu' else ''}{self.call} #{self.number}"


@dataclass
class Member:
    """One rank's record of one group."""

    id: str
    name: str
    """As messages show it, with the group's description if it has one."""
    rank: int
    global_ranks: tuple[int, ...]
    failure: str | None
    failed_us: int | None
    collectives: dict[str, int]
    operations: list[Operation]
    """In the order in which they began."""


@dataclass
class Process:
    path: Path
    host: str
    pid: int
    written_us: int
    members: list[Member]

    @property
    def global_rank(self) -> int:
        """In its newest group, since a process that starts over may get another."""
        return self.members[-1].global_ranks[self.members[-1].rank]


@dataclass
class Group:
    name: str
    global_ranks: tuple[int, ...]
    members: dict[int, Member] = field(default_factory=dict)
    """By rank in the group. Ranks that left no record are absent."""
    is_survived: bool = False
    """It failed, and one of its processes went on to finish a call in another group."""


@dataclass
class Job:
    processes: list[Process]
    """In the order in which they wrote."""
    groups: list[Group]

    @property
    def size(self) -> int:
        return len({rank for group in self.groups for rank in group.global_ranks})

    @property
    def written_us(self) -> int:
        return self.processes[-1].written_us


def without_copies(processes: list[Process]) -> list[Process]:
    """The last file of each process, where several folders have one."""
    ordered = sorted(processes, key=lambda process: process.written_us)
    return list({(p.host, p.pid, p.members[0].id, p.members[0].rank): p for p in ordered}.values())


def latest_job(processes: list[Process]) -> Job:
    """The process that wrote last, and all that are tied to it by shared groups."""
    by_group: dict[str, list[Process]] = {}
    for process in processes:
        for member in process.members:
            by_group.setdefault(member.id, []).append(process)
    latest = max(processes, key=lambda process: process.written_us)
    found, unvisited = {id(latest): latest}, [latest]
    while unvisited:
        for member in unvisited.pop().members:
            fellows = {id(p): p for p in by_group.pop(member.id, []) if id(p) not in found}
            found.update(fellows)
            unvisited.extend(fellows.values())
    ordered = sorted(found.values(), key=lambda process: process.written_us)
    return Job(ordered, _groups(ordered))


def _groups(processes: Iterable[Process]) -> list[Group]:
    groups: dict[str, Group] = {}
    for process in processes:
        calls = (call for member in process.members for call in member.operations)
        last_success = max((c.began_us for c in calls if c.ended_us is not None), default=0)
        for member in process.members:
            group = groups.setdefault(member.id, Group(member.name, member.global_ranks))
            group.members[member.rank] = member
            group.is_survived |= member.failed_us is not None and member.failed_us < last_success
    return list(groups.values())
