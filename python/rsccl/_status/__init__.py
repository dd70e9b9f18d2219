"""`rsccl status`. It imports neither torch nor the extension, so that it answers at once."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import sys
import time
from typing import Any

from rsccl._status import ranks
from rsccl._status.ranks import NoAnswer, Rank

CLEAR_SCREEN = "\x1b[H\x1b[2J"
LONGEST_COMMAND = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pid",
        nargs="?",
        type=int,
        metavar="PID",
        help="a rank on this host, or its launcher; needed if the host runs several jobs",
    )
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    parser.add_argument("--watch", action="store_true", help="ask again until the job ends")
    parser.add_argument(
        "--interval", type=_seconds, default=2.0, metavar="SECONDS", help="for --watch (default: 2)"
    )


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0.1 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0.1 up")


def run(args: argparse.Namespace) -> int:
    pid, has_shown = args.pid, False
    while True:
        try:
            text, data, pid = _ask(pid)
        except NoAnswer as error:
            if not has_shown:
                print(f"rsccl status: {error}", file=sys.stderr)
                return 1
            if pid is None or pid not in ranks.sockets():
                print("rsccl status: the job has ended", file=sys.stderr)
                return 0
            # A job that is suspended may come back.
            print(f"rsccl status: {error}", file=sys.stderr)
        else:
            if args.watch and not args.json:
                text = (CLEAR_SCREEN if sys.stdout.isatty() else "\n" * has_shown) + text
            try:
                print(json.dumps(data) if args.json else text, flush=True)
            except BrokenPipeError:
                # Python would fail again on its last flush.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                return 0
        if not args.watch:
            return 0
        has_shown = True
        time.sleep(args.interval)


def _ask(pid: int | None) -> tuple[str, dict[str, Any], int | None]:
    """The answer as text and as data, and the rank to ask next time, if one job was meant."""
    sockets = ranks.sockets()
    meant = set(sockets) if pid is None else _ranks_of(pid, set(sockets))
    if not meant:
        raise NoAnswer(_why_none(pid))
    with contextlib.ExitStack() as closing:
        # All are greeted, since a rank that is stopped is asked through another of its job.
        jobs: dict[str, list[Rank]] = {}
        for rank in sorted(ranks.greet(sockets, closing), key=lambda it: it.rank):
            if meant & {rank.pid, *rank.pids}:
                jobs.setdefault(rank.job, []).append(rank)
        known = {it for job in jobs.values() for rank in job for it in (rank.pid, *rank.pids)}
        silent = sorted(meant - known)
        if not jobs:
            state = "is stopped" if ranks.is_stopped(silent[0]) else "does not answer"
            raise NoAnswer(
                f"pid {silent[0]} {state}, and no other rank of its job answers on this host"
            )
        if len(jobs) > 1 or silent:
            return *_listing(jobs, silent), pid
        [(job, [rank, *_])] = jobs.items()
        reply = rank.ask()
        return f"job {job}: {reply['text']}", {"job": job, **reply["status"]}, rank.pid


def _ranks_of(pid: int, all_ranks: set[int]) -> set[int]:
    if pid in all_ranks:
        return {pid}
    return {rank for rank in all_ranks if pid in ranks.ancestors(rank)}


def _why_none(pid: int | None) -> str:
    if pid is None:
        return "no job of this user's is running with rsccl on this host"
    try:
        owner = os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return f"there is no process {pid}"
    if owner != os.geteuid():
        return f"pid {pid} is another user's, and only a job's own user can ask it"
    return f"pid {pid} is in no rsccl group of two or more ranks, and has started no such process"


def _listing(jobs: dict[str, list[Rank]], silent: list[int]) -> tuple[str, dict[str, Any]]:
    rows = [f"{'PID':>8}  {'JOB':<14}  {'RANKS':>5}  COMMAND"]
    entries = []
    for job, members in jobs.items():
        first, command = members[0], ranks.command(members[0].pid)
        pids = sorted({pid for rank in members for pid in (rank.pid, *rank.pids)})
        entries.append({"job": job, "size": first.size, "pids": pids, "command": command})
        rows.append(f"{first.pid:>8}  {job:<14}  {first.size:>5}  {command[:LONGEST_COMMAND]}")
    for pid in silent:
        rows.append(f"{pid:>8}  {'(no answer)':<21}  {ranks.command(pid)[:LONGEST_COMMAND]}")
    rows.append("Choose a job with `rsccl status PID`.")
    data = {"format": "rsccl-jobs", "version": 1, "jobs": entries, "silent_pids": silent}
    return "\n".join(rows), data
