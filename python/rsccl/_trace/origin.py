"""Which job the records are of, and how old they are. Old files stay, so a reader must be told."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path

from rsccl._status import ranks
from rsccl._trace.records import Job, Process

UNITS = ((86400, "day"), (3600, "hour"), (60, "minute"), (1, "second"))


def describe(job: Job, skipped: Iterable[Path]) -> Iterator[str]:
    first = min(job.processes, key=lambda process: process.global_rank)
    yield (
        f"The job: global rank {first.global_rank} was pid {first.pid} on {first.host}. "
        f"It last wrote at {moment(job.written_us)}."
    )
    here = [process for process in job.processes if process.host == socket.gethostname()]
    if any(map(_is_running, here)):
        yield "It is still running, and may have moved on since; `rsccl status` asks it."
    else:
        if here:
            yield "It has ended on this host, so this is not about a job that runs here now."
        else:
            yield "It ran on other hosts, so check that time against the job that you mean."
        if running := ranks.sockets():
            yield f"Another job is running here; `rsccl status {min(running)}` asks it."
    read_until = max(_modified(process.path) for process in job.processes)
    if any(_modified(path) > read_until for path in skipped):
        yield "A skipped file is newer than these records, and may be of a later job."


def moment(time_us: int) -> str:
    """Such as "2026-03-01 09:30:00 UTC (3 hours ago)"."""
    local = datetime.fromtimestamp(time_us / 1e6).astimezone()
    age = int(time.time() - time_us / 1e6)
    unit, noun = next((unit for unit in UNITS if abs(age) >= unit[0]), UNITS[-1])
    count = abs(age) // unit
    side = "ago" if age >= 0 else "ahead of this host's clock"
    return f"{local:%Y-%m-%d %H:%M:%S %Z} ({count} {noun}{'s' * (count != 1)} {side})"


def _is_running(process: Process) -> bool:
    try:
        state, *fields = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[18]) / os.sysconf("SC_CLK_TCK")
    # A process that started after the file was written only has the same pid.
    return state != b"Z" and time.time() - age <= process.written_us / 1e6


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0
