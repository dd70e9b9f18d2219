"""`rsccl trace`: what the ranks' records say when read side by side."""

from __future__ import annotations

import argparse
import json
import sys
import textwrap
from pathlib import Path

from rsccl._trace import findings, timeline
from rsccl._trace.records import Job, TraceError, latest_job, read_all


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        type=Path,
        metavar="PATH",
        help="trace files, or directories of them (default: where rsccl writes them)",
    )
    parser.add_argument(
        "--timeline", type=Path, metavar="FILE", help="write a timeline for ui.perfetto.dev"
    )


def run(args: argparse.Namespace) -> int:
    try:
        processes = read_all(args.paths or [_default_directory()])
        job = latest_job(processes)
        if args.timeline:
            args.timeline.write_text(json.dumps(timeline.of(job)))
    except (TraceError, OSError, ImportError) as error:
        print(f"rsccl trace: error: {error}", file=sys.stderr)
        return 2
    others = len(processes) - len(job.processes)
    skipped = f"; skipped {others} from earlier jobs" if others else ""
    print(f"Read the records of {len(job.processes)} of {job.size} ranks{skipped}.")
    _report(job)
    if args.timeline:
        print(f"Wrote the timeline to {args.timeline}.")
    return 0


def _default_directory() -> Path:
    from rsccl._extension import native

    return native.trace_directory()


def _report(job: Job) -> None:
    partings = sorted(filter(None, map(findings.parting, job.groups)))
    for _, sentence in partings:
        print(sentence)
    if not partings:
        print("The ranks agree on every recorded call, and none is waiting.")
    if slowest := findings.slowest(job):
        print(slowest)
    if failure := findings.failure(job):
        print("The failure, as the ranks reported it:")
        print(textwrap.indent(failure, "  "))
