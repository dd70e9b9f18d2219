"""Trains with workers that you may kill, stop and start at any time.

    python examples/elastic_training.py store &
    python examples/elastic_training.py worker &    # as often as you like, from any host

Training goes on while one worker lives. A newcomer gets the weights and the optimizer's state from
the others. Only the store must stay.
"""

import argparse
import os
import socket
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

import rsccl

FEATURES = 16


def batch(step, rank, device):
    """Points of one fixed function, different for every step and rank."""
    generator = torch.Generator().manual_seed(1000 * step + rank)
    inputs = torch.randn(64, FEATURES, generator=generator)
    targets = (inputs @ torch.linspace(-0.5, 0.5, FEATURES)).tanh().unsqueeze(1)
    return inputs.to(device), targets.to(device)


def work(args):
    torch.set_num_threads(1)
    job = rsccl.elastic.Job(
        dist.TCPStore(args.host, args.port),
        min_size=args.min_workers,
        timeout=timedelta(seconds=args.timeout),
    )
    layers = nn.Sequential(nn.Linear(FEATURES, 64), nn.Tanh(), nn.Linear(64, 1))
    model = nn.parallel.DistributedDataParallel(layers.to(args.device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loss = None

    def backward(step):
        nonlocal loss
        inputs, targets = batch(step, dist.get_rank(), args.device)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        time.sleep(args.pause)

    size = None
    for step in job.run(backward, args.steps, state=[model, optimizer]):
        optimizer.step()
        if size != dist.get_world_size() or step % 100 == 0:
            size = dist.get_world_size()
            say(f"step {step:5}  rank {dist.get_rank()} of {size}  loss {loss.item():.5f}")
    weights = sum(parameter.sum().item() for parameter in model.parameters())
    say(f"finished {job.step} steps; the weights sum to {weights:.6f}")
    dist.destroy_process_group()


def serve(args):
    listener = socket.create_server((args.host, args.port))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        args.host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    say(f"the store is at port {store.port}")
    threading.Event().wait()


def say(line):
    print(f"[pid {os.getpid()}] {line}\n", end="", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("role", choices=["store", "worker"])
    parser.add_argument("--host", default="127.0.0.1", help="the store's address")
    parser.add_argument("--port", type=int, default=29400)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--min-workers", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=10, help="seconds to wait for a worker")
    parser.add_argument("--pause", type=float, default=0.02, help="seconds added to each step")
    args = parser.parse_args()
    (serve if args.role == "store" else work)(args)


if __name__ == "__main__":
    main()
