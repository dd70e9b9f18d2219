"""A job's records as Chrome trace events, which Perfetto reads."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from typing import Any

from rsccl._trace.records import Job, Process

Event = dict[str, Any]


def of(job: Job) -> dict[str, Any]:
    members = (member for process in job.processes for member in process.members)
    start = min((call.began_us for member in members for call in member.operations), default=0)
    ordered = enumerate(sorted(job.processes, key=lambda it: it.global_rank), start=1)
    return {"traceEvents": [event for pid, it in ordered for event in _events(pid, it, start)]}


class _Rows:
    """Slices in a row must not overlap, and async calls do. Each takes the first free row."""

    def __init__(self) -> None:
        self._free: list[int] = []
        self._busy_until: list[tuple[int, int]] = []

    def take(self, began: int, ended: int, new_row: int) -> int:
        """Calls come in the order in which they began."""
        while self._busy_until and self._busy_until[0][0] <= began:
            heapq.heappush(self._free, heapq.heappop(self._busy_until)[1])
        row = heapq.heappop(self._free) if self._free else new_row
        heapq.heappush(self._busy_until, (ended, row))
        return row


def _events(pid: int, process: Process, start: int) -> Iterator[Event]:
    name = f"rank {process.global_rank} (pid {process.pid} on {process.host})"
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
    new_row = 1
    for member in process.members:
        rows = {"cpu": _Rows(), "gpu": _Rows()}
        for call in member.operations:
            ended = process.written_us if call.ended_us is None else call.ended_us
            row = rows[call.device].take(call.began_us, ended, new_row)
            if row == new_row:
                new_row += 1
                label = {"name": f"group {member.name}, {call.device.upper()}"}
                yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": row, "args": label}
            yield {
                "ph": "X",
                "name": f"{call.kind} (unfinished)" if call.ended_us is None else call.kind,
                "pid": pid,
                "tid": row,
                "ts": call.began_us - start,
                "dur": max(ended - call.began_us, 0),
                "args": {"call": str(call), "bytes": call.bytes},
            }
