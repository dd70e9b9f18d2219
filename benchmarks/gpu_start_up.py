"""What connecting costs in time and GPU memory, beside nccl.

    python benchmarks/gpu_start_up.py --ranks 8

Each backend gets fresh processes, and they take turns. Ranks that share a GPU pose as hosts, so
NCCL connects over loopback. Times are the slowest rank's, and memory is the mean of the ranks.
The time of `new_group` varies by a third between rounds, so each turn has several.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from rsccl import _launcher

BACKENDS = ("nccl", "rsccl")
NEW_GROUP_ROUNDS = 5


def start_up(state):
    store = dist.PrefixStore("job", state.store)
    dist.init_process_group(
        state.backend, store=store, rank=state.rank, world_size=state.size, device_id=state.device
    )
    dist.all_reduce(state.tensor)


def subgroups(state, make):
    """Two halves and two sets of alternate ranks, as a two-dimensional mesh has."""
    ranks, half = list(range(state.size)), state.size // 2
    for split in ([ranks[:half], ranks[half:]], [ranks[::2], ranks[1::2]]):
        dist.all_reduce(state.tensor, group=make(split))


def by_new_group(state):
    subgroups(state, lambda split: dist.new_subgroups_by_enumeration(split)[0])


def by_split_group(state):
    subgroups(state, lambda split: dist.split_group(split_ranks=split))


def all_pairs(state):
    batch = []
    for peer in sorted(set(range(state.size)) - {state.rank}):
        batch.append(dist.P2POp(dist.isend, state.tensor, peer))
        batch.append(dist.P2POp(dist.irecv, state.inboxes[peer], peer))
    for work in dist.batch_isend_irecv(batch):
        work.wait()


# Each with its number of rounds.
STAGES = {
    "start-up": (start_up, 1),
    "four subgroups, new_group": (by_new_group, NEW_GROUP_ROUNDS),
    "four subgroups, split_group": (by_split_group, 1),
    "exchange between all pairs": (all_pairs, 1),
}


def meet(state, name, value=None):
    """Every rank's value, through the store, so that neither backend has a part in it."""
    state.store.set(f"{name}/{state.rank}", json.dumps(value))
    return [json.loads(state.store.get(f"{name}/{rank}")) for rank in range(state.size)]


def used_bytes(state, name):
    meet(state, f"before {name}")
    free, total = torch.cuda.mem_get_info()
    sharers = max(1, state.size / _launcher.gpu_count())
    return statistics.mean(meet(state, f"after {name}", (total - free) / sharers))


def run_rank(rank, args):
    if args.ranks > _launcher.gpu_count():
        os.environ.update(_launcher.shared_gpu_environment(rank))
    device = torch.device("cuda", rank % _launcher.gpu_count())
    torch.cuda.set_device(device)
    state = argparse.Namespace(backend=args.backend, rank=rank, size=args.ranks, device=device)
    state.store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    state.tensor = torch.zeros(256, device=device)
    state.inboxes = torch.zeros(args.ranks, 256, device=device)
    results, used = {}, used_bytes(state, "all")
    for name, (stage, rounds) in STAGES.items():
        for turn in range(rounds):
            start = time.perf_counter()
            stage(state)
            torch.cuda.synchronize()
            seconds = max(meet(state, f"{name} {turn}", time.perf_counter() - start))
            before, used = used, used_bytes(state, f"{name} {turn}")
            results.setdefault(name, []).append((seconds, (used - before) / 2**20))
    if rank == 0:
        args.results.write_text(json.dumps(results))
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=8, choices=range(4, 65, 2), metavar="EVEN")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--mps", action="store_true")
    args = parser.parse_args()
    if _launcher.gpu_count() == 0:
        sys.exit("this benchmark needs a GPU")
    runs = {backend: [] for backend in BACKENDS}
    with tempfile.TemporaryDirectory() as folder:
        args.results = Path(folder, "results.json")
        for backend in BACKENDS * args.turns:
            args.backend = backend
            _launcher.start_ranks(run_rank, args)
            runs[backend].append(json.loads(args.results.read_text()))
    print(f"{args.ranks} ranks, the median of {args.turns} turns")
    print(f"{'':28}" + "".join(f"{name + ', s':>12}{'MiB':>8}" for name in BACKENDS))
    for stage in STAGES:
        cells = ""
        for turns in runs.values():
            rounds = [figures for turn in turns for figures in turn[stage]]
            seconds, mib = map(statistics.median, zip(*rounds, strict=True))
            cells += f"{seconds:12.3f}{mib:8.0f}"
        print(f"{stage:28}{cells}")


if __name__ == "__main__":
    main()
