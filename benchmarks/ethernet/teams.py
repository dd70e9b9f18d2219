"""Sets of ranks that pose as several hosts on one machine, each set with its own variables.

NCCL reads its variables once in a process, so each way to tune it needs ranks of its own. All sets
start together, and then take turns.
"""

import argparse
import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rsccl import _launcher, _native

RATE_VARIABLE = "PACE_GBIT"


def add_arguments(parser: argparse.ArgumentParser, teams: list[str]) -> None:
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--hosts", type=int, help="default: one for each rank")
    parser.add_argument("--mps", action="store_true", help="for ranks that share a GPU")
    parser.add_argument("--gbit", type=float, help="hold what each rank sends to this rate")
    parser.add_argument(
        "--teams",
        nargs="+",
        default=teams,
        metavar="BACKEND[,VARIABLE=VALUE...]",
        help=f"default: {' '.join(teams)}",
    )


def hold_to_rate(args: argparse.Namespace) -> None:
    """Runs this program again with `pace.c` loaded, if a rate is asked for."""
    if args.gbit is None or RATE_VARIABLE in os.environ:
        return
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("pace.c"), f"{folder}/pace.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        preloaded = f"{library} {os.environ.get('LD_PRELOAD', '')}"
        environment = {**os.environ, "LD_PRELOAD": preloaded, RATE_VARIABLE: str(args.gbit)}
        sys.exit(subprocess.run([sys.executable, *sys.argv], env=environment).returncode)


class Team:
    def __init__(self, name: str, args: argparse.Namespace, folder: str, shared: dict[str, str]):
        self.name = name
        backend, *settings = name.split(",")
        variables = {**shared, **dict(setting.split("=") for setting in settings)}
        context = multiprocessing.get_context("fork")
        self._pipes, self._processes = [], []
        for rank in range(args.ranks):
            ours, theirs = context.Pipe()
            details = (rank, args, backend, variables, folder, theirs)
            self._processes.append(context.Process(target=_serve, args=details, daemon=True))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def run(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        for pipe in self._pipes:
            pipe.send((function, arguments))
        return [pipe.recv() for pipe in self._pipes]

    def leave(self) -> None:
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send(None)

    def join(self) -> None:
        for process in self._processes:
            process.join(10)


@contextlib.contextmanager
def started(args: argparse.Namespace, prepare: Callable[..., Any]) -> Iterator[list[Team]]:
    """The teams, once all their ranks have run `prepare(args)`."""
    if _launcher.gpu_count() == 0:
        sys.exit("this benchmark needs a GPU")
    shares_a_host = (args.hosts or args.ranks) < args.ranks and _launcher.gpu_count() < args.ranks
    if shares_a_host and _native.nccl_version() < (2, 30, 3):
        sys.exit("ranks of one host that share a GPU need NCCL 2.30.3 or later")
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(_launcher.mps()) if args.mps else {}
        folders = [stack.enter_context(tempfile.TemporaryDirectory()) for _ in args.teams]
        teams = [Team(name, args, it, client) for name, it in zip(args.teams, folders, strict=True)]
        for step in (Team.join, Team.leave):
            for team in teams:
                stack.callback(step, team)
        gpu, cores = teams[0].run(torch.cuda.get_device_name)[0], len(os.sched_getaffinity(0))
        rate = f"{args.gbit:g} Gbit/s" if args.gbit else "no limit"
        print(f"{args.ranks} ranks as {args.hosts or args.ranks} hosts on {gpu}, {cores} cores")
        print(f"over loopback, with {rate}; torch {torch.__version__}")
        for number, team in enumerate(teams):
            print(f"  {number}: {team.name}", flush=True)
            # In turn, since the waiting kernels of all teams together could fill the GPU.
            team.run(prepare, args)
        yield teams


def _serve(
    rank: int,
    args: argparse.Namespace,
    backend: str,
    variables: dict[str, str],
    folder: str,
    pipe: Connection,
) -> None:
    hosts, gpus = args.hosts or args.ranks, _launcher.gpu_count()
    os.environ.update(_launcher.shared_gpu_environment(rank), MASTER_ADDR=_launcher.LOOPBACK)
    host = f"host{rank * hosts // args.ranks}"
    os.environ.update(NCCL_HOSTID=host, RSCCL_HOST_ID=host, **variables)
    if hosts < args.ranks and gpus < args.ranks:
        os.environ.update(_launcher.nccl_sharing_environment(16))
    torch.set_num_threads(1)
    torch.cuda.set_device(rank % gpus)
    place = {"rank": rank, "world_size": args.ranks, "timeout": timedelta(seconds=60)}
    dist.init_process_group(backend, f"file://{folder}/store", **place)
    while request := pipe.recv():
        function, arguments = request
        pipe.send(function(*arguments))
    dist.destroy_process_group()
