"""What lossless compression does to an all-reduce of CPU tensors over TCP.

    python benchmarks/cpu/compression.py

The ranks meet on loopback. For a slower link, shape that of a new network namespace:

    unshare -n sh -c 'ip link set lo up && tc qdisc add dev lo root tbf rate 2gbit burst 128k \\
        latency 50ms && python benchmarks/cpu/compression.py'
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist

import rsccl
from rsccl import _launcher

MODES = ("off", "auto", "lossless")
# Each as the type that the values were made in, and the type that holds them.
DATA = {
    "bfloat16": (torch.bfloat16, torch.bfloat16),
    "float16": (torch.float16, torch.float16),
    "float32": (torch.float32, torch.float32),
    "float32 from autocast": (torch.bfloat16, torch.float32),
}


def milliseconds(values, tensor, group):
    tensor.copy_(values)
    dist.barrier(group)
    start = time.perf_counter()
    dist.all_reduce(tensor, group=group)
    dist.barrier(group)
    return (time.perf_counter() - start) * 1e3


def run_rank(rank, args):
    dist.init_process_group("rsccl")
    options = [rsccl.Options(compression=mode, shared_memory_bytes=0) for mode in MODES]
    groups = [dist.new_group(pg_options=it) for it in options]
    torch.manual_seed(rank)
    if rank == 0:
        print(f"{f'{args.mib} MiB, normal values, ms':28}", *(f"{mode:>9}" for mode in MODES))
    for name, (made, held) in DATA.items():
        values = torch.randn((args.mib << 20) // held.itemsize).to(made).to(held)
        sums = [torch.empty_like(values) for _ in groups]
        turns = [
            [milliseconds(values, *each) for each in zip(sums, groups, strict=True)]
            for _ in range(1 + args.turns)
        ]
        assert all(torch.equal(it.view(torch.uint8), sums[0].view(torch.uint8)) for it in sums)
        if rank == 0:
            medians = map(statistics.median, zip(*turns[1:], strict=True))
            print(f"{name:28}", *(f"{median:9.1f}" for median in medians), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--mib", type=int, default=16)
    parser.add_argument("--turns", type=int, default=7)
    parser.set_defaults(mps=False)
    _launcher.start_ranks(run_rank, parser.parse_args())
