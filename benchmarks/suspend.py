"""Measures the GPU memory that a group holds awake and suspended, as the driver counts it.

    python benchmarks/suspend.py

The ranks share the first GPU, which nothing else may use meanwhile. Each group has made an
all-reduce and an exchange of sends, and a graph of both is replayed after each resumption.
"""

import argparse
import os
import time

import torch
import torch.distributed as dist

import rsccl
from rsccl import _launcher, _native

MIB = 2**20
LINKS = ["peer", "host", "tcp", "nccl"]


def used():
    """MiB for each rank."""
    torch.cuda.synchronize()
    dist.barrier()
    time.sleep(0.1)
    free, total = torch.cuda.mem_get_info()
    dist.barrier()
    return (total - free) / MIB / dist.get_world_size()


def timed(call):
    began = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - began)


def measure(tensor, received, options):
    before, size = used(), dist.get_world_size()
    with rsccl.Communicator.of().subgroup(range(size), options=options) as comm:

        def calls():
            comm.all_reduce(tensor)
            comm.send_recv([(tensor, (comm.rank + 1) % size)], [(received, (comm.rank - 1) % size)])

        calls()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            calls()
        for value in (1, 2):
            awake, counted = used() - before, comm.memory_stats()
            suspending = timed(comm.suspend)
            asleep = used() - before
            resuming = timed(comm.resume)
            tensor.fill_(value)
            graph.replay()
            assert received.unique().tolist() == [value * size]
        del graph
        comm.suspend()
    return awake, asleep, counted["pinned"] / MIB, suspending, resuming


def main(rank, args):
    os.environ.update(_launcher.shared_gpu_environment(rank))
    torch.cuda.set_device(0)
    dist.init_process_group("gloo")
    tensor, received = torch.zeros(2, MIB, device="cuda")
    nccl = ".".join(map(str, _native.nccl_version()))
    rows = ["| A rank | Awake, MiB | Suspended | Pinned, awake | `suspend`, ms | `resume` |"]
    rows.append("|---|--:|--:|--:|--:|--:|")
    for link in args.links:
        os.environ["RSCCL_HOST_ID"] = f"host{rank}" if link == "tcp" else "one"
        options = rsccl.Options(
            **{"network_transport" if link == "tcp" else "local_transport": link}
        )
        # The first group loads kernels, which stay with the process.
        figures = [measure(tensor, received, options) for _ in range(2)][-1]
        name = f"NCCL {nccl}" if link == "nccl" else link
        rows.append(f"| {name} | " + " | ".join(f"{it:.1f}" for it in figures) + " |")
        while rank == 0 and rows:
            print(rows.pop(0), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--links", nargs="+", choices=LINKS, default=LINKS)
    parser.set_defaults(mps=False)
    _launcher.start_ranks(main, parser.parse_args())
