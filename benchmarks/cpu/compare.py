"""Times CPU operations side by side: rsccl from Rust and through torch, Open MPI from C, and gloo.

Every contender's ranks start once and then take turns, so that a change in the machine's speed
touches all alike. A rank connects to this script's socket and answers each line
`BACKEND OPERATION DTYPE MODE BYTES CALLS` with the seconds that the calls took. Between turns it
is blocked and uses no CPU.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import itertools
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent
OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all", "send_recv")
DTYPES = ("float32", "bfloat16", "float16", "float64", "int32", "int64", "uint8")
UNITS = {"K": 1 << 10, "M": 1 << 20}
TIMEOUT_SECONDS = 120


@dataclasses.dataclass(frozen=True)
class Case:
    op: str
    dtype: str
    mode: str
    size: str

    def bytes(self) -> int:
        unit = UNITS.get(self.size[-1], 1)
        return int(self.size.rstrip("KM")) * unit


class Ranks:
    """The processes of one timing program."""

    def __init__(self, stack: contextlib.ExitStack, size: int) -> None:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.address = str(self.folder / "socket")
        self._stack, self._size = stack, size
        self._server = stack.enter_context(socket.socket(socket.AF_UNIX))
        self._server.bind(self.address)
        self._server.listen(size)
        self._server.settimeout(TIMEOUT_SECONDS)

    def start(self, command: list[str], **variables: str) -> None:
        process = subprocess.Popen([*command, self.address], env={**os.environ, **variables})
        self._stack.callback(_reap, process)

    def start_each(self, command: list[str], transport: str) -> None:
        for rank in range(self._size):
            self.start(
                command,
                RANK=str(rank),
                WORLD_SIZE=str(self._size),
                MASTER_ADDR="127.0.0.1",
                GLOO_SOCKET_IFNAME="lo",
                OMP_NUM_THREADS="1",
                RSCCL_COMPRESSION="off",  # The buffers hold zeros.
                RSCCL_HOST_ID=f"host{rank if transport == 'tcp' else 0}",
            )

    def meet(self, pin: bool) -> None:
        """With `pin` and enough cores, each rank's main thread gets one to itself."""
        cores = sorted(os.sched_getaffinity(0))
        self._lines = []
        for index in range(self._size):
            connection = self._stack.enter_context(self._server.accept()[0])
            if pin and self._size <= len(cores):
                pid = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
                os.sched_setaffinity(pid, [cores[index * (len(cores) // self._size)]])
            connection.settimeout(TIMEOUT_SECONDS)
            self._lines.append(self._stack.enter_context(connection.makefile("rw")))

    def time(self, backend: str, case: Case, calls: int) -> float:
        """Seconds per call on the slowest rank."""
        for line in self._lines:
            print(
                backend, case.op, case.dtype, case.mode, case.bytes(), calls, file=line, flush=True
            )
        return max(float(line.readline()) for line in self._lines) / calls


def _reap(process: subprocess.Popen[bytes]) -> None:
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.terminate()


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    ranks: Ranks
    backend: str

    def runs(self, case: Case) -> bool:
        if self.backend == "mpi":
            return case.dtype == "float32" and case.mode == "blocking"
        # Torch's fake backend copies in the other collectives.
        return self.backend != "fake" or case.op == "all_reduce"


def _start_mpi(ranks: Ranks, size: int, transport: str) -> None:
    timer = str(ranks.folder / "timer")
    subprocess.run(["mpicc", "-O2", "-o", timer, str(HERE / "mpi_timer.c")], check=True)
    ranks.start(
        ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", str(size), timer],
        OMPI_MCA_hwloc_base_binding_policy="none",
        OMPI_MCA_pml="ob1",
        OMPI_MCA_btl="self,tcp" if transport == "tcp" else "self,vader",
        OMPI_MCA_btl_tcp_if_include="lo",
        OMPI_MCA_oob_tcp_if_include="lo",
    )


@contextlib.contextmanager
def contenders(args: argparse.Namespace, transport: str) -> Iterator[list[Contender]]:
    with contextlib.ExitStack() as stack:
        found = []
        if shutil.which("mpicc") is None:
            print("Open MPI is left out: mpicc is not on the PATH", file=sys.stderr)
        else:
            _start_mpi(ranks := Ranks(stack, args.ranks), args.ranks, transport)
            found.append(Contender("Open MPI", ranks, "mpi"))
        for timer in args.rust_timer:
            (ranks := Ranks(stack, args.ranks)).start_each([str(timer.resolve())], transport)
            name = "rsccl, Rust" if len(args.rust_timer) == 1 else timer.name
            found.append(Contender(name, ranks, "rsccl"))
        if args.backends:
            command = [sys.executable, str(HERE / "torch_timer.py"), ",".join(args.backends)]
            (ranks := Ranks(stack, args.ranks)).start_each(command, transport)
            names = {"rsccl": "rsccl, torch", "fake": "do nothing"}
            found += [Contender(names.get(name, name), ranks, name) for name in args.backends]
        for ranks in dict.fromkeys(contender.ranks for contender in found):
            ranks.meet(not args.no_pin)
        yield found


def compare(field: list[Contender], case: Case, args: argparse.Namespace) -> dict[str, float]:
    """Each contender's median over its turns, in microseconds a call."""
    field = [contender for contender in field if contender.runs(case)]
    turns = {each.name: [each.ranks.time(each.backend, case, 1)] for each in field}
    # The first turn only finds how many calls fill one.
    for _, each in itertools.product(range(args.turns + 1), field):
        calls = max(1, int(args.seconds / min(turns[each.name])))
        turns[each.name].append(each.ranks.time(each.backend, case, calls))
    trips = 2 if case.op == "send_recv" else 1
    return {name: statistics.median(times[2:]) * 1e6 / trips for name, times in turns.items()}


def parse_arguments() -> argparse.Namespace:
    def names(text: str) -> list[str]:
        return [name for name in text.split(",") if name]

    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--ranks", type=int, default=2, help="for each contender")
    add("--transports", type=names, default="shm,tcp", help="tcp gives each rank its own host id")
    add("--ops", type=names, default=",".join(OPERATIONS), help="send_recv is half a round trip")
    add("--sizes", type=names, default="1K,64K,1M,25M", help="bytes in the larger buffer")
    add("--dtypes", type=names, default="float32", help=", ".join(DTYPES))
    add("--modes", type=names, default="blocking", help="blocking, async")
    add("--backends", type=names, default="rsccl,fake,gloo", help="to time through torch")
    add("--rust-timer", type=Path, action="append", help="prebuilt; repeat it to compare builds")
    add("--no-pin", action="store_true", help="leave it to the kernel where ranks run")
    add("--turns", type=int, default=7, help="for each contender and case")
    add("--seconds", type=float, default=0.02, help="the length of a turn")
    add("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()
    for given, known in (
        (args.transports, ("shm", "tcp")),
        (args.ops, OPERATIONS),
        (args.dtypes, DTYPES),
        (args.modes, ("blocking", "async")),
    ):
        if unknown := set(given) - set(known):
            parser.error(f"{unknown.pop()!r} is not one of {', '.join(known)}")
    return args


def build_rust_timer() -> Path:
    command = "cargo build --release -p rsccl-engine --example timer --message-format=json"
    built = subprocess.run(command.split(), cwd=HERE, check=True, stdout=subprocess.PIPE)
    paths = (json.loads(line).get("executable") for line in built.stdout.splitlines())
    return Path(next(filter(None, paths)))


def main() -> None:
    args = parse_arguments()
    args.rust_timer = args.rust_timer or [build_rust_timer()]
    cases = [Case(*c) for c in itertools.product(args.ops, args.dtypes, args.modes, args.sizes)]
    rows = []
    for transport in args.transports:
        with contenders(args, transport) as field:
            title = f"{args.ranks} ranks, {transport}, µs a call"
            print(f"\n{title:<40}", *(f"{each.name:>12}" for each in field))
            for case in cases:
                times = compare(field, case, args)
                rows.append({"transport": transport, **dataclasses.asdict(case), "us": times})
                cells = (f"{times[c.name]:,.2f}" if c.name in times else "-" for c in field)
                label = " ".join(dataclasses.astuple(case))
                print(f"{label:<40}", *(f"{cell:>12}" for cell in cells), flush=True)
    if args.json is not None:
        args.json.write_text(json.dumps({"version": 1, "ranks": args.ranks, "results": rows}))


if __name__ == "__main__":
    main()
