"""Kills a rank in the middle of training. The others shrink the group and finish.

    python examples/survive_failure.py

It starts its own ranks and keeps the store, because torchrun would end them all when one dies.
"""

import argparse
import multiprocessing
import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn

HOST = "127.0.0.1"
FEATURES = 16


def batch(step, rank):
    """Points of one fixed function, different for every step and rank."""
    generator = torch.Generator().manual_seed(1000 * step + rank)
    inputs = torch.randn(64, FEATURES, generator=generator)
    return inputs, (inputs @ torch.linspace(-0.5, 0.5, FEATURES)).tanh().unsqueeze(1)


def train(model, progress, args, is_victim):
    # A rank may have got one step further than the others. All go on from rank 0's state.
    dist.broadcast(progress, 0)
    replica = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(int(progress), args.steps):
        inputs, targets = batch(step, dist.get_rank())
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(replica(inputs), targets)
        if is_victim and step == args.steps // 2:
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()
        optimizer.step()
        progress += 1
        if dist.get_rank() == 0 and step % max(args.steps // 10, 1) == 0:
            say(f"step {step:4}  ranks {dist.get_world_size()}  loss {loss.item():.4f}")


def leave_out_the_dead(error):
    """More ranks may die meanwhile. The next error then lists them too."""
    tried = []
    while len(error.lost_ranks) > len(tried):
        try:
            return dist.shrink_group(tried := error.lost_ranks)
        except dist.DistBackendError as later:
            error = later
    raise error


def run_rank(rank, port, args):
    torch.set_num_threads(1)
    dist.init_process_group(
        "rsccl", store=dist.TCPStore(HOST, port), rank=rank, world_size=args.ranks
    )
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Linear(FEATURES, 64), nn.Tanh(), nn.Linear(64, 1))
    progress = torch.zeros((), dtype=torch.int64)
    while progress < args.steps:
        try:
            train(model, progress, args, is_victim=rank == args.victim)
        except dist.DistBackendError as error:
            say(f"rank {rank} carries on after: {error}")
            leave_out_the_dead(error)
    weights = sum(parameter.sum().item() for parameter in model.parameters())
    say(f"rank {rank} finished {int(progress)} steps; its weights sum to {weights:.6f}")
    dist.destroy_process_group()


def say(line):
    print(line + "\n", end="", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--victim", type=int, default=1, help="the rank that dies")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    if args.ranks < 2 or not 0 <= args.victim < args.ranks or args.steps < 1:
        parser.error("it takes two ranks or more, a victim among them, and at least one step")

    store = dist.TCPStore(HOST, 0, is_master=True, wait_for_workers=False)
    start = multiprocessing.get_context("spawn").Process
    ranks = [start(target=run_rank, args=(rank, store.port, args)) for rank in range(args.ranks)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    del ranks[args.victim]
    return 1 if any(process.exitcode for process in ranks) else 0


if __name__ == "__main__":
    sys.exit(main())
