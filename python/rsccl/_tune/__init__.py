"""`rsccl tune`: checks and times every algorithm on both links, and saves what "auto" should do."""

from __future__ import annotations

import argparse
import contextlib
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
from rsccl._communicator import Communicator
from rsccl._extension import native
from rsccl._tune import rules
from rsccl._tune.trials import CALLS, Contender, Trial

SMALLEST = 1 << 10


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
    os.environ.update(RSCCL_TUNING_FILE=os.path.join(os.devnull, "none"))
    torch.cuda.set_device(rank % _launcher.gpu_count())
    dist.init_process_group("rsccl")
    hardware, links = _survey()
    _say(f"{hardware}\nfloat32 in graph replay")
    has_nccl = "without NCCL" not in hardware
    default = Contender("nccl", "nccl") if has_nccl else Contender("auto", "auto")
    sizes = [SMALLEST * 4**step for step in range(32) if SMALLEST * 4**step <= args.largest << 20]
    link, chosen = rules.choose(_measure(default, links, sizes), links)
    if rank == 0:
        save(args.output, rules.table(hardware, link, chosen))
    _report(link, chosen, "NCCL" if has_nccl else "the default, since NCCL refuses these ranks")
    _say(f"saved in {args.output}")
    dist.destroy_process_group()


def _survey() -> tuple[str, list[str]]:
    """The hardware's name, and the links that it has."""
    options, links = native.Options(local_transport="auto"), ["host"]
    with Communicator.of().subgroup(range(dist.get_world_size()), options=options) as comm:  # type: ignore[union-attr]
        hardware = comm._backend._hardware(torch.cuda.current_device())
        try:
            comm.empty(1)
        except dist.DistBackendError as refusal:
            _say(f"no peer memory: {refusal}")
        else:
            links.insert(0, "peer")
    return hardware, links


def _measure(default: Contender, links: list[str], sizes: list[int]) -> rules.Results:
    names = {
        link: dict.fromkeys(
            n for call in CALLS for n in native.tunable_algorithms(call, link == "host")
        )
        for link in links
    }
    results: rules.Results = {}
    for contender in [default, *(Contender(link, name) for link in links for name in names[link])]:
        _say(f"trying {contender.algorithm} over {contender.link}")
        with contextlib.closing(Trial(contender, sizes)) as trial:
            for case in contender.cases("peer" in links):
                if contender != default:
                    trial.stress(case)
                others = results.setdefault(case, {})
                others[contender] = trial.time(case, others.get(default))
    if "peer" in links:
        with contextlib.closing(Trial(Contender("peer", "auto"), sizes)) as trial:
            trial.stress_fused_norm()
    return results


def _report(link: str, chosen: dict[str, rules.Rules], default: str) -> None:
    for case, its_rules in chosen.items():
        names = list(its_rules[0]["microseconds"])
        _say(f"\n{case}, microseconds\n{'':12}" + "".join(f"{name:>15}" for name in names))
        for rule in its_rules:
            cells = "".join(f"{rule['microseconds'].get(name, '-'):>15}" for name in names)
            _say(f"{rule['up_to_bytes'] >> 10:>8} KiB{cells}  {rule['algorithm']}")
    _say(f"\nGain of {link} memory over {default}, as the geometric mean over the sizes:")
    gains = {case: rules.gain(its_rules) for case, its_rules in chosen.items()}
    for case, gain in {**gains, "all": statistics.geometric_mean(gains.values())}.items():
        _say(f"{case:>26} {gain:5.2f}x")


def save(path: Path, table: dict[str, Any]) -> None:
    """Puts `table` in place of the one for the same hardware, and keeps the others."""
    native.save_tuning_table(path, json.dumps(table))


def _say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)
