"""Host time of one all-reduce, through torch.distributed and through rsccl.Communicator.

    python benchmarks/host_time.py [cpu] [cuda]

One rank, so that no peer is waited for. It prints the median of several runs, in microseconds.
"""

import statistics
import sys
import time

import torch
import torch.distributed as dist

import rsccl

CALLS, RUNS = 500, 41


def microseconds(all_reduce, tensor, async_op):
    start = time.perf_counter()
    for _ in range(CALLS):
        work = all_reduce(tensor, async_op=async_op)
        if async_op:
            work.wait()
    elapsed = time.perf_counter() - start
    if tensor.is_cuda:
        torch.cuda.synchronize()
    return elapsed / CALLS * 1e6


def main():
    dist.init_process_group("rsccl", store=dist.HashStore(), rank=0, world_size=1)
    ways = [dist.all_reduce, rsccl.Communicator.of().all_reduce]
    print(f"{'1 KiB':20} {'torch.distributed':>18} {'Communicator':>13}")
    for device in sys.argv[1:] or ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
        tensor = torch.zeros(256, device=device)
        for async_op in (False, True):
            # The two take turns, so that a change of load or clock speed reaches both.
            runs = [[microseconds(way, tensor, async_op) for way in ways] for _ in range(RUNS)]
            through_torch, direct = map(statistics.median, zip(*runs, strict=True))
            label = f"{device}, {'async and wait' if async_op else 'blocking'}"
            print(f"{label:20} {through_torch:18.2f} {direct:13.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
