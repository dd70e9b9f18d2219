"""Checks a request, then starts its ranks, unless torchrun already has."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from rsccl import _launcher
from rsccl._bench import plot
from rsccl._bench.measure import measure
from rsccl._bench.operations import OPERATIONS

DEFAULT_RANKS = 2


class _BadRequestError(Exception):
    pass


def run(args: argparse.Namespace) -> int:
    launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    try:
        _settle(args, launched)
    except _BadRequestError as error:
        print(f"rsccl bench: error: {error}", file=sys.stderr)
        return 2
    return measure(args) if launched else _start_ranks(args)


def _settle(args: argparse.Namespace, launched: bool) -> None:
    """Fills in the defaults that depend on the machine, and refuses what could not run."""
    if launched and (args.ranks is not None or args.mps):
        raise _BadRequestError("--ranks and --mps are for ranks that bench starts, not torchrun")
    args.ranks = int(os.environ["WORLD_SIZE"]) if launched else args.ranks or DEFAULT_RANKS
    args.device = args.device or ("cuda" if _launcher.gpu_count() else "cpu")
    args.backends = args.backends or ["rsccl", "nccl" if args.device == "cuda" else "gloo"]
    if args.device == "cuda" and not _launcher.gpu_count():
        raise _BadRequestError("--device cuda needs a GPU, and torch sees none")
    if args.device == "cpu" and (args.mps or "nccl" in args.backends):
        raise _BadRequestError(f"{'--mps' if args.mps else 'nccl'} needs --device cuda")
    if os.environ.get("RSCCL_REPLACE"):
        raise _BadRequestError("unset RSCCL_REPLACE, or rsccl would be compared with itself")
    for name in args.backends:
        if not dist.is_backend_available(name):
            raise _BadRequestError(f"torch has no backend named {name!r}")
    if args.ranks == 1 and "send_recv" in args.ops:
        if args.ops != list(OPERATIONS):
            raise _BadRequestError("send_recv needs two ranks")
        args.ops.remove("send_recv")
    if os.environ.get("RANK", "0") == "0":
        _check_outputs(args)


def _check_outputs(args: argparse.Namespace) -> None:
    if args.plot is not None:
        if Path(args.plot).suffix not in plot.SUFFIXES:
            raise _BadRequestError(f"--plot takes a file ending in {', '.join(plot.SUFFIXES)}")
        if args.ops == ["barrier"]:
            raise _BadRequestError("--plot draws latency over size, and barrier has no size")
        if importlib.util.find_spec("matplotlib") is None:
            raise _BadRequestError("--plot needs matplotlib: pip install matplotlib")
    for path in (Path(name) for name in (args.json, args.plot) if name not in (None, "-")):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise _BadRequestError(f"cannot write {path}")


def _start_ranks(args: argparse.Namespace) -> int:
    try:
        _launcher.start_ranks(_rank, args)
    except (RuntimeError, torch.multiprocessing.ProcessRaisedException) as error:
        print(f"rsccl bench: error: {error}", file=sys.stderr)
    except torch.multiprocessing.ProcessExitedException as error:
        if error.signal_name is not None:
            print(f"rsccl bench: error: {error}", file=sys.stderr)
    else:
        return 0
    return 1


def _rank(rank: int, args: argparse.Namespace) -> None:
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    sys.exit(measure(args))
