"""float32 all_reduce between ranks that share one GPU, beside its peers in the same processes.

    python benchmarks/gpu_all_reduce.py --ranks 2 --mps    graph replay, beside torch's symm_mem
    python benchmarks/gpu_all_reduce.py --ranks 2          eager calls, beside gloo and nccl

No link between GPUs is measured.
"""

import argparse
import os
import statistics
import sys
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm_mem

import rsccl
from rsccl import _launcher
from rsccl._bench.replay import Replay
from rsccl._bench.timing import Timer

SIZES = (1 << 10, 64 << 10, 1 << 20, 64 << 20)
KERNELS = ("auto", "broadcast_sum", "gather_sum", "two_shot", "ring")
TURNS = 5


def under_mps(comm, count):
    """Each contender's tensor, and the call that reduces it and returns the result."""
    name, ops = dist.group.WORLD.group_name, torch.ops.symm_mem
    theirs = symm_mem.empty(count, device="cuda")
    symm_mem.rendezvous(theirs, name)
    calls = {
        "symm_mem one-shot": (theirs, partial(ops.one_shot_all_reduce, theirs, "sum", name)),
        "symm_mem two-shot": (theirs, partial(ops.two_shot_all_reduce_, theirs, "sum", name)),
    }
    places = {"ordinary": torch.empty(count, device="cuda"), "comm.empty": comm.empty(count)}
    for place, tensor in places.items():
        for algo in KERNELS:
            calls[f"{algo}, {place}"] = tensor, partial(comm.all_reduce, tensor, algo=algo)
    return calls


def in_time_slices(groups, count):
    tensor = torch.empty(count, device="cuda")
    return {name: (tensor, partial(dist.all_reduce, tensor, group=g)) for name, g in groups.items()}


def compare(calls, replays):
    rank, size, turns = dist.get_rank(), dist.get_world_size(), {}
    for name, (tensor, run) in calls.items():
        pattern = (torch.arange(tensor.numel(), device="cuda") % 251).float()
        tensor.copy_(pattern * (rank + 1))
        result = run()
        if not torch.equal(tensor if result is None else result, pattern * sum(range(size + 1))):
            sys.exit(f"{name} gave a wrong sum")
        if replays:
            turns[name] = Replay(run, 0.01).turn
        else:
            timer = Timer(run, False, tensor.device, 0.05)
            turns[name] = lambda timer=timer: timer.turn()[0]
    times = [{name: turn() for name, turn in turns.items()} for _ in range(TURNS)]
    return {name: 1e6 * statistics.median(turn[name] for turn in times) for name in turns}


def run_rank(rank, args):
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    torch.cuda.set_device(0)
    dist.init_process_group("gloo")
    ours = dist.new_group(backend="rsccl", device_id=torch.device("cuda", 0))
    if args.mps:
        contenders = partial(under_mps, rsccl.Communicator.of(ours))
    else:
        # Only nccl needs the pretence of separate hosts, and rsccl has connected by now.
        os.environ.update(_launcher.shared_gpu_environment(rank))
        groups = {"rsccl": ours, "gloo": None, "nccl": dist.new_group(backend="nccl")}
        contenders = partial(in_time_slices, groups)
    # Freeing peer memory waits for the device, so all of it stays until the end.
    cases = [contenders(size // 4) for size in SIZES]
    columns = [compare(calls, args.mps) for calls in cases]
    if rank == 0:
        print(f"{args.ranks} ranks on one {torch.cuda.get_device_name()}, microseconds a call")
        print(f"{'':26}" + "".join(f"{size >> 10:>8} KiB" for size in SIZES))
        for name in columns[0]:
            print(f"{name:26}" + "".join(f"{column[name]:12.1f}" for column in columns))
    dist.barrier()
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2, choices=range(2, 9))
    parser.add_argument("--mps", action="store_true")
    args = parser.parse_args()
    if _launcher.gpu_count() == 0:
        sys.exit("this benchmark needs a GPU")
    _launcher.start_ranks(run_rank, args)


if __name__ == "__main__":
    main()
