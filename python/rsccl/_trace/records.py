"""Reads trace files, and joins those of one job. docs/formats.md gives the format."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FORMAT = "rsccl-trace"
VERSION = 1


class TraceError(Exception):
    pass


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
    rank: int
    global_ranks: list[int]
    failure: str | None
    collectives: dict[str, int]
    operations: list[Operation]


@dataclass
class Process:
    host: str
    pid: int
    written_us: int
    members: list[Member]


@dataclass
class Group:
    name: str
    global_ranks: list[int]
    members: dict[int, Member] = field(default_factory=dict)
    """By rank in the group. Ranks that left no record are absent."""


@dataclass
class Job:
    processes: list[Process]
    groups: list[Group]

    @property
    def size(self) -> int:
        return len({rank for group in self.groups for rank in group.global_ranks})


def read_all(paths: list[Path]) -> list[Process]:
    found = (sorted(path.glob("rsccl-*.json")) if path.is_dir() else [path] for path in paths)
    files = dict.fromkeys(file.resolve() for files in found for file in files)
    processes = [process for process in map(_read, files) if process.members]
    if not processes:
        raise TraceError(
            f"no records in {', '.join(map(str, paths))}; ranks write them when a group fails, "
            "or on rsccl.dump_trace()"
        )
    return processes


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
    return Job(ordered, _groups(member for process in ordered for member in process.members))


def _groups(members: Iterable[Member]) -> list[Group]:
    groups: dict[str, Group] = {}
    for member in members:
        group = groups.setdefault(member.id, Group(member.name, member.global_ranks))
        group.members[member.rank] = member
    return list(groups.values())


def _read(path: Path) -> Process:
    try:
        trace = json.loads(path.read_bytes())
        if trace["format"] != FORMAT:
            raise ValueError(f"its format is {trace['format']!r}")
        if trace["version"] != VERSION:
            raise TraceError(
                f"{path} has version {trace['version']} of the format, and this rsccl reads "
                f"version {VERSION}; read it with rsccl {trace.get('rsccl', 'that wrote it')}"
            )
        members = [_member(group) for group in trace["groups"]]
        return Process(trace["host"], trace["pid"], trace["written_us"], members)
    except (ValueError, LookupError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise TraceError(f"{path} is not an rsccl trace: {cause}") from None


def _member(group: dict[str, Any]) -> Member:
    fields = Operation.__dataclass_fields__
    if not 0 <= group["rank"] < len(group["global_ranks"]):
        raise ValueError(f"group {group['name']} has no rank {group['rank']}")
    return Member(
        id=group["id"],
        name=group["name"],
        rank=group["rank"],
        global_ranks=group["global_ranks"],
        failure=group["failure"] and group["failure"]["message"],
        collectives={device: group["collectives"][device] for device in ("cpu", "gpu")},
        operations=[Operation(*(entry[key] for key in fields)) for entry in group["operations"]],
    )
