"""Finds this user's ranks on this host, and asks them. rust/control has the other end."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import socket
import time
from pathlib import Path
from typing import Any

PROTOCOL_VERSION = 1
# Seconds. A frozen rank looks like a slow one, so all ranks together get this long to greet.
GREETING_TIME = 0.5
ANSWER_TIME = 5.0


class NoAnswer(Exception):
    """Its text is for the user."""


@dataclasses.dataclass
class Rank:
    """A process that has answered, and a connection over which it can be asked once."""

    pid: int
    job: str
    rank: int
    size: int
    # The job's ranks on this host, as far as this one knows.
    pids: list[int]
    connection: socket.socket

    def ask(self) -> dict[str, Any]:
        try:
            self.connection.settimeout(ANSWER_TIME)
            self.connection.sendall(b"?")
            return _read_line(self.connection)
        except (OSError, ValueError) as error:
            raise NoAnswer(f"pid {self.pid} stopped answering") from error


def sockets() -> dict[int, str]:
    """The path of each rank's socket, by pid."""
    found = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if os.stat(f"/proc/{pid}").st_uid == os.geteuid() and (path := _socket_of(pid)):
                found[pid] = path
    return found


def _socket_of(pid: int) -> str | None:
    for entry in os.listdir(f"/proc/{pid}/fd"):
        path = f"/proc/{pid}/fd/{entry}"
        with contextlib.suppress(FileNotFoundError):
            name = os.path.basename(os.readlink(path))
            if name.startswith("rsccl-status-") and name.endswith(" (deleted)"):
                return path
    return None


def greet(paths: dict[int, str], closing: contextlib.ExitStack) -> list[Rank]:
    """Those of the ranks that answer."""
    connections = {}
    for pid, path in paths.items():
        if not is_stopped(pid):
            connection = closing.enter_context(socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            if connection.connect_ex(path) == 0:
                connections[pid] = connection
    ranks, deadline = [], time.monotonic() + GREETING_TIME
    for pid, connection in connections.items():
        connection.settimeout(max(deadline - time.monotonic(), 0.001))
        try:
            greeting = _read_line(connection)
        except (OSError, ValueError):
            continue
        if greeting["version"] != PROTOCOL_VERSION:
            raise NoAnswer(f"pid {pid} runs another version of rsccl; ask with that version")
        identity = greeting["identity"]
        # Until their first group has formed, only their launcher connects the ranks of a job.
        identity["job"] = identity["job"] or f"set-up:{parent(pid)}"
        ranks.append(Rank(pid=pid, connection=connection, **identity))
    return ranks


def _read_line(connection: socket.socket) -> dict[str, Any]:
    with connection.makefile("rb") as stream:
        return dict(json.loads(stream.readline()))


def _stat(pid: int) -> list[str]:
    """The state and the parent. The command's name comes before them, and may hold anything."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()[:2]
    except OSError:
        return []


def is_stopped(pid: int) -> bool:
    return _stat(pid)[:1] in (["T"], ["t"])


def parent(pid: int) -> int:
    return int((_stat(pid) or ["0"])[-1])


def ancestors(pid: int) -> list[int]:
    """The process itself comes first."""
    return [pid, *ancestors(parent(pid))] if pid else []


def command(pid: int) -> str:
    try:
        words = Path(f"/proc/{pid}/cmdline").read_bytes().decode(errors="replace")
    except OSError:
        return ""
    return " ".join(words.replace("\0", " ").split())
