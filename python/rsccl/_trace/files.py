"""Finds trace files and checks each field. docs/formats.md gives the format."""

from __future__ import annotations

import json
import os
import reprlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from rsccl._trace.records import Member, Operation, Process

FORMAT = "rsccl-trace"
VERSION = 1
DEVICES = ("cpu", "gpu")
COUNTS = range(2**64)
# Some 4,500 years: any date that this reaches can be printed.
TIMES = range(2**57)
TAGS = range(-(2**31), 2**31)

Skipped = dict[Path, str]
"""What is wrong with each file that was not read, worded to follow its name."""


class OtherVersion(Exception):
    pass


def read_all(paths: list[Path]) -> tuple[list[Process], Skipped]:
    """The processes that had any group. A bad file spoils only itself."""
    processes, skipped = [], {}
    for file in _files(paths):
        try:
            processes.append(_read(file))
        except OSError as error:
            skipped[file] = f"cannot be read: {error.strerror}"
        except OtherVersion as error:
            skipped[file] = str(error)
        except (ValueError, RecursionError) as error:
            skipped[file] = f"is not an rsccl trace: {error}"
    skipped.update(_outvoted(processes))
    return [p for p in processes if p.members and p.path not in skipped], skipped


def _files(paths: list[Path]) -> list[Path]:
    found = (sorted(path.glob("rsccl-*.json")) if path.is_dir() else [path] for path in paths)
    return list({os.path.realpath(file): file for files in found for file in files}.values())


def _outvoted(processes: list[Process]) -> Iterator[tuple[Path, str]]:
    """The files that list other ranks for a group than most files do."""
    votes: dict[str, Counter[tuple[int, ...]]] = defaultdict(Counter)
    for process in processes:
        for member in process.members:
            votes[member.id][member.global_ranks] += 1
    agreed = {id: counts.most_common(1)[0][0] for id, counts in votes.items()}
    for process in processes:
        for member in process.members:
            if member.global_ranks != agreed[member.id]:
                yield process.path, f"disagrees with others on the ranks of group {member.name}"


def _read(path: Path) -> Process:
    content = path.read_bytes()
    if not content.strip():
        raise ValueError("it is empty")
    trace = _Value(json.loads(content), "")
    trace["format"].one_of(FORMAT)
    if (version := trace["version"].integer(COUNTS)) != VERSION:
        writer = trace["rsccl"].text() if trace.has("rsccl") else "that wrote it"
        raise OtherVersion(
            f"has version {version} of the format, and this rsccl reads version {VERSION}; "
            f"read it with rsccl {writer}"
        )
    members = [_member(group) for group in trace["groups"].items()]
    host, pid = trace["host"].text(), trace["pid"].integer(COUNTS)
    return Process(path, host, pid, trace["written_us"].integer(TIMES), members)


def _member(group: _Value) -> Member:
    global_ranks = tuple(rank.integer(COUNTS) for rank in group["global_ranks"].items())
    ranks = range(len(global_ranks))
    name = group["name"].text()
    if group.has("description") and (description := group["description"].text()):
        name = f"{name} ({description})"
    operations = [_operation(entry, ranks) for entry in group["operations"].items()]
    return Member(
        id=group["id"].text(),
        name=name,
        rank=group["rank"].integer(ranks),
        global_ranks=global_ranks,
        failure=None if group["failure"].value is None else group["failure"]["message"].text(),
        failed_us=group["failed_us"].integer(TIMES) if group.has("failed_us") else None,
        collectives={device: group["collectives"][device].integer(COUNTS) for device in DEVICES},
        operations=sorted(operations, key=lambda call: call.began_us),
    )


def _operation(entry: _Value, ranks: range) -> Operation:
    return Operation(
        device=entry["device"].one_of(*DEVICES),
        number=entry["number"].integer(COUNTS),
        kind=entry["kind"].text(),
        call=entry["call"].text(),
        bytes=entry["bytes"].integer(COUNTS),
        peer=entry["peer"].integer_or_null(ranks),
        tag=entry["tag"].integer(TAGS),
        began_us=entry["began_us"].integer(TIMES),
        ended_us=entry["ended_us"].integer_or_null(TIMES),
    )


class _Value:
    """A JSON value and its place in the file, for the message when it is not what it should be."""

    def __init__(self, value: Any, place: str) -> None:
        self.value, self._place = value, place

    def __getitem__(self, key: str) -> _Value:
        if not isinstance(self.value, dict):
            self._refuse("an object")
        if key not in self.value:
            raise ValueError(f"{self._name} lacks {key!r}")
        return _Value(self.value[key], f"{self._place}.{key}")

    def has(self, key: str) -> bool:
        return isinstance(self.value, dict) and self.value.get(key) is not None

    def items(self) -> Iterator[_Value]:
        if not isinstance(self.value, list):
            self._refuse("a list")
        return (_Value(item, f"{self._place}[{index}]") for index, item in enumerate(self.value))

    def text(self) -> str:
        if not isinstance(self.value, str):
            self._refuse("a string")
        return self.value

    def one_of(self, *choices: str) -> str:
        if self.value not in choices:
            self._refuse(" or ".join(map(repr, choices)))
        return str(self.value)

    def integer(self, allowed: range) -> int:
        # Tools that know only one kind of number write 1.0 for 1.
        is_whole = type(self.value) is int or (type(self.value) is float and self.value % 1 == 0)
        if not is_whole:
            self._refuse("a whole number")
        if int(self.value) not in allowed:
            self._refuse(f"at least {allowed.start} and less than {allowed.stop}")
        return int(self.value)

    def integer_or_null(self, allowed: range) -> int | None:
        return None if self.value is None else self.integer(allowed)

    @property
    def _name(self) -> str:
        return self._place.removeprefix(".") or "it"

    def _refuse(self, wanted: str) -> NoReturn:
        raise ValueError(f"{self._name} is {reprlib.repr(self.value)}, but should be {wanted}")
