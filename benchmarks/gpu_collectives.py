"""bfloat16 collectives between ranks that share one GPU under MPS, in graph replay.

    python benchmarks/gpu_collectives.py PATH --ranks 4

Peer memory is timed beside NCCL, and host memory beside plain copies to and from pinned memory.
PATH is a libnccl.so.2 of release 2.30.3 or later, which lets ranks share a GPU. No link between
GPUs is measured.
"""

import argparse
import os
import statistics
import sys
import time
from functools import partial

import torch
import torch.distributed as dist

import rsccl
from rsccl import _launcher
from rsccl._bench import operations
from rsccl._bench.replay import Replay

SIZES = (8 << 10, 1 << 20, 64 << 20)
NAMES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_recv")
ROWS, WIDTH = (1, 8, 32, 64), 8192
TURNS = 3
PARTS = ("nccl", "product", "norm", "host")


def say(label, cells):
    if dist.get_rank() == 0:
        print(f"{label:22}" + "".join(f"{cell:>24}" for cell in cells), flush=True)


def prepare(name, size, group):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    data = operations.Data(
        rank, ranks, size // 2 // ranks * ranks, torch.bfloat16, torch.device("cuda")
    )
    make = operations.shift if name == "send_recv" else operations.OPERATIONS[name].prepare
    call = make(data, group=group, async_op=False)
    call.run()
    if not operations.is_right(call, ranks):
        sys.exit(f"{name} of {size} bytes is wrong")
    return call.run


def compare(*runs):
    """Microseconds for each, in turns."""
    replays = [Replay(run, 0.01) for run in runs]
    turns = [[replay.turn() for replay in replays] for _ in range(TURNS)]
    return [1e6 * statistics.median(times) for times in zip(*turns, strict=True)]


def cell(ours, theirs):
    return f"{ours:.1f} / {theirs:.1f} = {theirs / ours:.2f}x"


def beside_nccl(ours, theirs):
    say("rsccl / NCCL", [f"{size >> 10} KiB" for size in SIZES])
    gains = []
    for name in NAMES:
        times = [compare(prepare(name, size, ours), prepare(name, size, theirs)) for size in SIZES]
        gains += [other / own for own, other in times]
        say(name, [cell(*pair) for pair in times])
    say("geometric mean", [f"{statistics.geometric_mean(gains):.2f}x"])


def together(first, second, side):
    """`first` on a stream of its own, while `second` runs."""
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        first()
    second()
    torch.cuda.current_stream().wait_stream(side)


def beside_a_product(ours, theirs):
    """The time that an overlapping collective adds to a matrix product."""
    left, right, out = torch.randn(3, 8192, 8192, dtype=torch.bfloat16, device="cuda")
    product, side = partial(torch.mm, left, right, out=out), torch.cuda.Stream(priority=-1)
    for name in ("all_gather", "reduce_scatter"):
        calls = [prepare(name, SIZES[-1], group) for group in (ours, theirs)]
        alone, *both = compare(product, *(partial(together, call, product, side) for call in calls))
        say(
            f"lost to {name}", [f"{both[0] - alone:.0f} / {both[1] - alone:.0f}", f"of {alone:.0f}"]
        )


def add_and_norm(x, residual, weight):
    wide = residual.add_(x).float()
    x.copy_(wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6) * weight)


def fused_norm(comm):
    say("fused / separate", [f"{rows} rows" for rows in ROWS])
    norm, cells = torch.compile(add_and_norm, dynamic=False), []
    weight = torch.rand(WIDTH, dtype=torch.bfloat16, device="cuda")
    for rows in ROWS:
        x, residual = (torch.randn(rows, WIDTH, dtype=torch.bfloat16, device="cuda") for _ in "xr")

        def separately(algo, x=x, residual=residual):
            comm.all_reduce(x, algo=algo)
            norm(x, residual, weight)

        algorithms = ("broadcast_sum", "gather_sum", "two_shot", "direct", "relay")
        fused = partial(comm.all_reduce_rms_norm, x, residual, weight, 1e-6)
        ours, *others = compare(fused, *(partial(separately, algo) for algo in algorithms))
        cells.append(cell(ours, min(others)))
    say("all_reduce_rms_norm", cells)


def least_bytes(name, size):
    """What this rank must write to host memory, and what it must read there."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    others = size - size // ranks
    return {
        "all_reduce": (size, 2 * others),
        "all_gather": (size // ranks, others),
        "broadcast": (0, size) if rank else (size, 0),
        "send_recv": (size, size),
    }.get(name, (others, others))


def beside_copies(ours):
    sizes = SIZES[::2]
    say("rsccl / copies", [f"{size >> 10} KiB" for size in sizes])
    pinned = torch.empty(3 * SIZES[-1], dtype=torch.uint8, pin_memory=True)
    on_gpu, side = torch.empty_like(pinned, device="cuda"), torch.cuda.Stream()
    for name in NAMES:
        cells = []
        for size in sizes:
            written, read = least_bytes(name, size)
            down = partial(pinned[:written].copy_, on_gpu[:written], non_blocking=True)
            up = partial(on_gpu[size:][:read].copy_, pinned[size:][:read], non_blocking=True)
            cells.append(
                cell(*compare(prepare(name, size, ours), partial(together, down, up, side)))
            )
        say(name, cells)
    comm, tensor = rsccl.Communicator.of(ours), torch.randn(SIZES[-1] // 2).bfloat16().cuda()
    runs = (partial(comm.all_reduce, tensor, dist.ReduceOp.AVG, algo=it) for it in ("int8", "auto"))
    say("int8 / plain", ["", cell(*compare(*runs))])


def run_rank(rank, args):
    torch.cuda.set_device(0)
    dist.init_process_group("gloo")
    say(f"{args.ranks} ranks on one {torch.cuda.get_device_name()}, microseconds a call", [])
    ours, theirs = (dist.new_group(backend=name) for name in ("rsccl", "nccl"))
    if "nccl" in args.parts:
        beside_nccl(ours, theirs)
    if "product" in args.parts:
        beside_a_product(ours, theirs)
    if "norm" in args.parts:
        fused_norm(rsccl.Communicator.of(ours))
    # A link lives until the driver has let go of its graphs, and would crowd the next one.
    time.sleep(0.2)
    dist.destroy_process_group(ours)
    if "host" in args.parts:
        options = rsccl.Options(local_transport="host")
        beside_copies(dist.new_group(backend="rsccl", pg_options=options))
    dist.barrier()
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2, choices=range(2, 9))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("nccl", metavar="PATH")
    args = parser.parse_args()
    if _launcher.gpu_count() == 0:
        sys.exit("this benchmark needs a GPU")
    sharing = _launcher.nccl_sharing_environment(24 if args.ranks <= 4 else 12)
    os.environ.update(sharing, LD_PRELOAD=args.nccl)
    # Replays never overlap here, so NCCL is spared the events that would order them.
    os.environ.setdefault("NCCL_GRAPH_MIXING_SUPPORT", "0")
    args.mps = True
    _launcher.start_ranks(run_rank, args)


if __name__ == "__main__":
    main()
