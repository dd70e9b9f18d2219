"""rsccl's library beside the real NCCL, both through vLLM's communicator in the same processes.

    python benchmarks/nccl_library.py --mps                     bfloat16 all-reduce within a host
    python benchmarks/nccl_library.py --mps --weights FILE      a model's weights between hosts

It needs vLLM, and NCCL 2.30.3 or later, which `LD_PRELOAD` can supply. The ranks share one GPU.
With `--weights` they pose as hosts and talk over loopback. No real link is measured.
"""

import argparse
import os
import statistics
import sys
import time
from functools import partial

import safetensors.torch
import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator

import rsccl.nccl
from rsccl import _launcher
from rsccl._bench.replay import Replay
from rsccl._bench.timing import Timer

SIZES = [8 << 10 << step for step in range(8)]
TURNS = 5


def medians(turns):
    """Each contender's median, from turns that alternate."""
    times = [{name: turn() for name, turn in turns.items()} for _ in range(TURNS)]
    return {name: statistics.median(each[name] for each in times) for name in turns}


def report(label, times, unit):
    ours, theirs = times["rsccl"], times["nccl"]
    if dist.get_rank() == 0:
        print(f"{label:28}{ours * unit:10.1f}{theirs * unit:10.1f}{theirs / ours:8.1f}", flush=True)


def eagerly(clients, given, result):
    # Looking the stream up takes longer than a small call.
    arguments = given, result, dist.ReduceOp.SUM, torch.cuda.current_stream()
    timers = {
        name: Timer(partial(client.all_reduce, *arguments), False, given.device, 0.01)
        for name, client in clients.items()
    }
    return medians({name: lambda timer=timer: timer.turn()[0] for name, timer in timers.items()})


def all_reduce(clients, size):
    pattern = (torch.arange(size // 2, device="cuda") % 7).bfloat16()
    given, result = pattern * (dist.get_rank() + 1), torch.empty_like(pattern)

    def call(client):
        return client.all_reduce(given, result, stream=torch.cuda.current_stream())

    calls = {name: partial(call, client) for name, client in clients.items()}
    for name, run in calls.items():
        result.zero_()
        if not torch.equal(run(), pattern * sum(range(dist.get_world_size() + 1))):
            sys.exit(f"{name} gave a wrong sum")
    report(f"{size >> 10} KiB, eager, us", eagerly(clients, given, result), 1e6)
    replayed = medians({name: Replay(run, 0.005).turn for name, run in calls.items()})
    report(f"{size >> 10} KiB, in a graph, us", replayed, 1e6)


def send_weights(clients, path):
    expected = list(safetensors.torch.load_file(path, device="cuda:0").values())
    weights = [tensor.clone() for tensor in expected]

    def turn(client):
        for tensor in weights if dist.get_rank() > 0 else []:
            tensor.zero_()
        torch.cuda.synchronize()
        dist.barrier()
        start = time.perf_counter()
        for tensor in weights:
            client.broadcast(tensor, 0)
        torch.cuda.synchronize()
        dist.barrier()
        seconds = time.perf_counter() - start
        if not all(map(torch.equal, weights, expected)):
            sys.exit("the weights changed on the way")
        return seconds

    times = medians({name: partial(turn, client) for name, client in clients.items()})
    megabytes = sum(tensor.nbytes for tensor in weights) / 1e6
    report(f"{len(weights)} tensors, {megabytes:.0f} MB, ms", times, 1e3)


def run_rank(rank, args):
    if args.weights:
        os.environ.update(_launcher.shared_gpu_environment(rank), RSCCL_HOST_ID=f"host{rank}")
        os.environ.setdefault("RSCCL_NETWORK_TRANSPORT", "tcp")
    else:
        os.environ.update(_launcher.nccl_sharing_environment(24 if args.ranks <= 4 else 12))
        # Replays never overlap here, so NCCL is spared the events that would order them.
        os.environ.setdefault("NCCL_GRAPH_MIXING_SUPPORT", "0")
    torch.cuda.set_device(0)
    if args.own_stream:
        torch.cuda.set_stream(torch.cuda.Stream())
    dist.init_process_group("gloo")
    paths = {"rsccl": rsccl.nccl.library_path(), "nccl": "libnccl.so.2"}
    clients = {name: PyNcclCommunicator(dist.group.WORLD, 0, path) for name, path in paths.items()}
    if any(client.disabled for client in clients.values()):
        sys.exit("vLLM could not use one of the libraries")
    if rank == 0:
        version = clients["nccl"].nccl.ncclGetVersion()
        print(f"{args.ranks} ranks on one {torch.cuda.get_device_name()}, NCCL {version}")
        print(f"{'':28}{'rsccl':>10}{'nccl':>10}{'ratio':>8}")
    if args.weights:
        send_weights(clients, args.weights)
    else:
        # Both libraries drop a call without elements, so this is the client's own time.
        report("no elements, eager, us", eagerly(clients, *torch.empty(2, 0, device="cuda")), 1e6)
        for size in SIZES:
            all_reduce(clients, size)
    dist.barrier()
    for client in clients.values():
        client.destroy()
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2, choices=range(2, 9))
    parser.add_argument("--mps", action="store_true")
    parser.add_argument("--own-stream", action="store_true", help="not the default one, as in vLLM")
    parser.add_argument("--weights", metavar="FILE", help="a .safetensors file")
    args = parser.parse_args()
    if _launcher.gpu_count() == 0:
        sys.exit("this benchmark needs a GPU")
    if not (args.mps or args.weights):
        sys.exit("NCCL needs --mps for ranks that share a GPU within a host")
    _launcher.start_ranks(run_rank, args)


if __name__ == "__main__":
    main()
