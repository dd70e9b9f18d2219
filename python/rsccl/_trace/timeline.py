"""A job's records as Chrome trace events, which Perfetto reads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rsccl._trace.records import Job, Process

Event = dict[str, Any]


def of(job: Job) -> dict[str, Any]:
    members = (member for process in job.processes for member in process.members)
    start = min((call.began_us for member in members for call in member.operations), default=0)
    ordered = enumerate(sorted(job.processes, key=_global_rank), start=1)
    return {"traceEvents": [event for pid, it in ordered for event in _events(pid, it, start)]}


def _global_rank(process: Process) -> int:
    return process.members[0].global_ranks[process.members[0].rank]


def _events(pid: int, process: Process, start: int) -> Iterator[Event]:
    name = f"rank {_global_rank(process)} (pid {process.pid} on {process.host})"
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
    # When each row is free again. Slices in a row must not overlap, and async calls do.
    free_at: list[int] = []
    for member in process.members:
        rows: dict[str, list[int]] = {"cpu": [], "gpu": []}
        for call in member.operations:
            row = next((row for row in rows[call.device] if free_at[row] <= call.began_us), None)
            if row is None:
                row = len(free_at)
                rows[call.device].append(row)
                free_at.append(0)
                label = {"name": f"group {member.name}, {call.device.upper()}"}
                yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": row + 1, "args": label}
            is_finished = call.ended_us is not None
            free_at[row] = call.ended_us or process.written_us
            yield {
                "ph": "X",
                "name": call.kind if is_finished else f"{call.kind} (unfinished)",
                "pid": pid,
                "tid": row + 1,
                "ts": call.began_us - start,
                "dur": max(free_at[row] - call.began_us, 0),
                "args": {"call": str(call), "bytes": call.bytes},
            }
