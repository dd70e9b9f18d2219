"""`rsccl tune`: checks and times the all-reduce algorithms, and saves what "auto" should do."""

from __future__ import annotations

import argparse
import functools
import json
import os
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.multiprocessing.spawn import ProcessException

from rsccl import _launcher, _paths
from rsccl._bench.replay import Replay
from rsccl._communicator import Communicator
from rsccl._extension import native

# "auto" stands for what the group does without a table.
CANDIDATES = ("auto", *native.tunable_algorithms())
SMALLEST = 1 << 10
# A kernel must beat the default by this much to displace it.
MARGIN = 0.95
# One that is this many times slower than the best is not tried on larger tensors.
HOPELESS = 20
TURNS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=int, help="2 to 8; default: one for each GPU, or 2")
    parser.add_argument("--mps", action="store_true", help="for jobs that share a GPU under MPS")
    parser.add_argument("--largest", type=int, default=256, metavar="MIB", help="default: 256")
    parser.add_argument(
        "--output",
        type=_paths.expanded,
        help="default: the file that jobs read (see RSCCL_TUNING_FILE)",
    )


def run(args: argparse.Namespace) -> int:
    args.ranks = max(2, min(8, _launcher.gpu_count())) if args.ranks is None else args.ranks
    args.output = args.output or native.tuning_file()
    try:
        if not 2 <= args.ranks <= 8 or args.largest < 1:
            raise ValueError("--ranks must be 2 to 8, and --largest at least 1")
        if args.output is None:
            raise ValueError("there is no home folder; give --output")
        native.check_tuning_file(args.output)
        if not _launcher.gpu_count():
            raise ValueError("it needs a GPU, and torch sees none")
        args.output.parent.mkdir(parents=True, exist_ok=True)
        _launcher.start_ranks(_rank, args)
    except (OSError, ValueError, RuntimeError, ProcessException) as error:
        print(f"rsccl tune: error: {error}", file=sys.stderr)
        return 1
    return 0


def _rank(rank: int, args: argparse.Namespace) -> None:
    # An earlier table must not colour the new one.
    os.environ.update(RSCCL_TUNING_FILE=os.path.join(os.devnull, "none"), RSCCL_ALGO="auto")
    device = rank % _launcher.gpu_count()
    torch.cuda.set_device(device)
    dist.init_process_group("rsccl")
    comm = Communicator.of()
    hardware = comm._backend._hardware(device)
    _say(f"{hardware}\nfloat32 all_reduce in graph replay, microseconds")
    count = args.largest << 18
    table = {
        "hardware": hardware,
        "ordinary": _rules(comm, "ordinary", torch.empty(count, device="cuda")),
        "peer_memory": _rules(comm, "peer memory", comm.empty(count)),
    }
    if rank == 0:
        save(args.output, table)
        _say(f"\nsaved in {args.output}")
    dist.destroy_process_group()


def _rules(comm: Communicator, title: str, room: torch.Tensor) -> list[dict[str, Any]]:
    _say(f"\n{title:>12}" + "".join(f"{name:>15}" for name in CANDIDATES) + "  choice")
    rules, candidates, size = [], list(CANDIDATES), SMALLEST
    while size <= room.nbytes:
        tensor = room[: size // room.itemsize]
        times = {name: _time(comm, tensor, name) for name in candidates}
        best = min(times, key=lambda name: times[name] * (MARGIN if name == "auto" else 1))
        rules.append({"up_to_bytes": size, "algorithm": best, "microseconds": times})
        cells = (f"{times[name]:15.1f}" if name in times else f"{'-':>15}" for name in CANDIDATES)
        _say(f"{size >> 10:>8} KiB{''.join(cells)}  {best}")
        candidates = [n for n in candidates if n == "auto" or times[n] < HOPELESS * times[best]]
        size *= 4
    return rules


def _time(comm: Communicator, tensor: torch.Tensor, name: str) -> float:
    """Microseconds a call, once the algorithm has given the exact sum of small integers."""
    pattern = torch.arange(tensor.numel(), device=tensor.device) % 251
    comm.all_reduce(tensor.copy_(pattern * (comm.rank + 1)), algo=name)
    if not torch.equal(tensor, (pattern * sum(range(comm.size + 1))).float()):
        raise RuntimeError(f"{name} gave a wrong sum of {tensor.nbytes} bytes; nothing was saved")
    replay = Replay(functools.partial(comm.all_reduce, tensor, algo=name), seconds=0.01)
    return round(1e6 * statistics.median(replay.turn() for _ in range(TURNS)), 2)


def save(path: Path, table: dict[str, Any]) -> None:
    """Puts `table` in place of the one for the same hardware, and keeps the others."""
    native.save_tuning_table(path, json.dumps(table))


def _say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)
