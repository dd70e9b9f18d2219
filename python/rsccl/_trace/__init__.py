"""`rsccl trace`: what the ranks' records say when read side by side."""

from __future__ import annotations

import argparse
import io
import json
import sys
import textwrap
from pathlib import Path

from rsccl import _paths
from rsccl._trace import files, findings, origin, timeline
from rsccl._trace.records import Group, Job, latest_job, without_copies


class TraceError(Exception):
    pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        type=_paths.expanded,
        metavar="PATH",
        help="trace files, or directories of them (default: where rsccl writes them)",
    )
    parser.add_argument(
        "--timeline",
        type=_paths.expanded,
        metavar="FILE",
        help="write a timeline for ui.perfetto.dev",
    )


def run(args: argparse.Namespace) -> int:
    # Names in a trace may hold characters that this terminal lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _explain(args.paths or [_default_directory()], args.timeline)
    except (TraceError, OSError, ImportError) as error:
        print(f"rsccl trace: error: {error}", file=sys.stderr)
        return 2
    return 0


def _explain(paths: list[Path], timeline_path: Path | None) -> None:
    processes, skipped = files.read_all(paths)
    for path, complaint in skipped.items():
        print(f"rsccl trace: skipped {path}, which {complaint}", file=sys.stderr)
    if skipped and not processes:
        raise TraceError("no other file has records")
    if not processes:
        raise TraceError(
            f"no records in {', '.join(map(str, paths))}; ranks write them when a group fails, "
            "or on rsccl.dump_trace()"
        )
    if timeline_path and timeline_path.resolve() in {p.path.resolve() for p in processes}:
        raise TraceError(f"{timeline_path} is a trace; give --timeline another file")
    processes = without_copies(processes)
    job = latest_job(processes)
    others = len(processes) - len(job.processes)
    earlier = f"; skipped {others} from earlier jobs" if others else ""
    print(f"Read the records of {len(job.processes)} of {job.size} ranks{earlier}.")
    print(*origin.describe(job, skipped), sep="\n", end="\n\n")
    _report(job)
    if timeline_path:
        timeline_path.write_text(json.dumps(timeline.of(job)))
        print(f"Wrote the timeline to {timeline_path}.")


def _default_directory() -> Path:
    from rsccl import _native

    return _native.trace_directory()


def _report(job: Job) -> None:
    if survived := [group for group in job.groups if group.is_survived]:
        print("Earlier, the job went on after a failure:")
        print(textwrap.indent("\n".join(_trouble(survived)), "  "), end="\n\n")
    lines = _trouble([group for group in job.groups if not group.is_survived])
    scope = "In its other groups, the" if survived else "The"
    print(*lines or [f"{scope} ranks agree on every recorded call, and none is waiting."], sep="\n")
    if slowest := findings.slowest(job):
        print(slowest)


def _trouble(groups: list[Group]) -> list[str]:
    partings = sorted(filter(None, map(findings.parting, groups)))
    lines = [f"{sentence} That call began at {origin.moment(time)}." for time, sentence in partings]
    if failure := findings.failure(groups):
        lines += ["The failure, as the ranks reported it:", textwrap.indent(failure, "  ")]
    return lines
