"""Times exact and quantized all-reduce in one run, and gives the error of each.

    python benchmarks/quantized.py --mps
    python benchmarks/quantized.py --device cpu --link shared

It starts its own ranks. With `--link sockets` each seems to have a host of its own, so that NCCL or
rsccl's CPU transport sends over loopback TCP.
"""

import argparse
import os
import statistics
import time
from datetime import timedelta

import torch
import torch.distributed as dist

import rsccl
from rsccl import _launcher

ALGOS = {"exact": "auto", "fp8": "fp8", "int8": "int8", "int4": "int4"}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--link", choices=["sockets", "shared"], default="sockets")
    parser.add_argument("--mib", type=int, default=64, help="the size of the float32 tensor")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--mps", action="store_true", help="run the ranks under a private MPS")
    args = parser.parse_args()
    args.device = args.device or ("cuda" if _launcher.gpu_count() else "cpu")
    if args.device == "cuda" and not _launcher.gpu_count():
        parser.error("--device cuda needs a GPU, and torch sees none")
    if min(args.ranks, args.mib, args.repeats) < 1:
        parser.error("--ranks, --mib and --repeats must be at least 1")
    return args


def seconds(comm, algo, given, result):
    """One call, from when all ranks are ready until this rank has its result."""
    comm.barrier()
    start = time.perf_counter()
    comm.all_reduce(given, out=result, algo=algo)
    if given.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def run_rank(rank, args):
    if args.link == "sockets":
        os.environ.update(_launcher.shared_gpu_environment(rank), RSCCL_HOST_ID=f"rank{rank}")
    torch.set_num_threads(1)
    if args.device == "cuda":
        torch.cuda.set_device(rank % _launcher.gpu_count())
    dist.init_process_group("rsccl", timeout=timedelta(seconds=60))
    comm = rsccl.Communicator.of()

    torch.manual_seed(rank)
    given = torch.randn(args.mib << 18, device=args.device)
    exact, result = torch.empty_like(given), torch.empty_like(given)
    comm.all_reduce(given, out=exact)
    errors = {}
    for name, algo in ALGOS.items():
        comm.all_reduce(given, out=result, algo=algo)
        errors[name] = ((result - exact).square().sum() / exact.square().sum()).sqrt().item()

    # The algorithms take turns, so that a busy spell hits them alike. The slowest rank counts.
    rounds = range(args.repeats)
    times = torch.tensor(
        [[seconds(comm, a, given, result) for a in ALGOS.values()] for _ in rounds]
    )
    comm.all_reduce(times, dist.ReduceOp.MAX)
    if rank == 0:
        report(args, dict(zip(ALGOS, times.T.tolist(), strict=True)), errors)
    dist.destroy_process_group()


def report(args, times, errors):
    hardware = torch.cuda.get_device_name() if args.device == "cuda" else "CPU"
    print(
        f"{args.mib} MiB of float32, {args.ranks} ranks, {hardware}{', MPS' * args.mps}, "
        f"{args.link}, torch {torch.__version__}"
    )
    print(f"{'':6}{'median ms':>11}{'least ms':>10}{'speed-up':>10}{'L2 error':>10}")
    exact = statistics.median(times["exact"])
    for name, each in times.items():
        median = statistics.median(each)
        print(
            f"{name:6}{median * 1e3:11.2f}{min(each) * 1e3:10.2f}"
            f"{exact / median:10.2f}{errors[name]:10.2%}"
        )


def main():
    args = parse_arguments()
    _launcher.start_ranks(run_rank, args)


if __name__ == "__main__":
    main()
