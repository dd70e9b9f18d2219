"""Times how fast a job heals, on ranks of this machine.

    python benchmarks/healing.py kill
    python benchmarks/healing.py torchft --device cuda

`kill` times DDP under `rsccl.elastic`, from a SIGKILL until all survivors have finished a step
without the dead. `torchft` times a change of quorum, from `configure` to the end of the first
all-reduce, on rsccl's group and on torchft's own.
"""

import argparse
import logging
import multiprocessing
import os
import signal
import statistics
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

import rsccl
from rsccl import _launcher

TIMEOUT = timedelta(seconds=60)
LINKS = ["peer", "host", "tcp", "nccl"]


def train(port, host, reports):
    logging.disable(logging.WARNING)
    os.environ.update(RSCCL_HOST_ID=host, RSCCL_LOG="error")
    torch.set_num_threads(1)
    job = rsccl.elastic.Job(dist.TCPStore(_launcher.LOOPBACK, port), timeout=TIMEOUT)
    layers = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer, size = torch.optim.Adam(model.parameters()), None

    def backward(_):
        optimizer.zero_grad()
        model(torch.randn(32, 256)).square().mean().backward()

    for _ in job.run(backward, 10**9, [model, optimizer]):
        optimizer.step()
        if size != (size := dist.get_world_size()):
            reports.send((size, time.monotonic()))


def when_all_have_stepped(workers):
    """The time at which the last of `workers` finished a step in a group of just these."""

    def first_step(reports):
        while reports.poll(TIMEOUT.total_seconds()):
            size, at = reports.recv()
            if size == len(workers):
                return at
        raise TimeoutError("a worker made no step")

    return max(first_step(reports) for _, reports in workers)


def time_kills(context, args, is_one_host, victims):
    """The oldest workers die, so rank 0 is always among them."""
    store, workers, seconds = _launcher.serve_store(), [], []
    try:
        for turn in range(args.turns):
            while len(workers) < args.ranks:
                ours, theirs = context.Pipe(duplex=False)
                host = "one" if is_one_host else f"host{turn}.{len(workers)}"
                process = context.Process(target=train, args=(store.port, host, theirs))
                process.start()
                workers.append((process, ours))
                when_all_have_stepped(workers)
            time.sleep(0.05)
            dead, workers, struck = workers[:victims], workers[victims:], time.monotonic()
            for process, _ in dead:
                os.kill(process.pid, signal.SIGKILL)
            seconds.append(when_all_have_stepped(workers) - struck)
    finally:
        for process, _ in workers:
            process.kill()
    return seconds


def kill(context, args):
    print("| From a kill to the next step, in ms | Median | Slowest |\n|---|--:|--:|")
    for link, is_one_host in (("Shared memory", True), ("TCP", False)):
        for victims in (1, 2):
            seconds = time_kills(context, args, is_one_host, victims)
            figures = f"{1e3 * statistics.median(seconds):.0f} | {1e3 * max(seconds):.0f}"
            print(f"| {link}, {victims} of {args.ranks} killed | {figures} |", flush=True)


def reconfigure(rank, args, port, together, times):
    import torchft

    from rsccl.torchft import ProcessGroupRsccl

    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_NCCL_NONBLOCKING_TIMEOUT="60")
    torch.set_num_threads(1)
    if args.device == "cpu":
        groups = {"rsccl": ProcessGroupRsccl(TIMEOUT), "gloo": torchft.ProcessGroupGloo(TIMEOUT)}
    else:
        if (gpus := torch.cuda.device_count()) < args.ranks:
            os.environ.update(_launcher.shared_gpu_environment(rank))
        torch.cuda.set_device(rank % gpus)
        groups = {"nccl": torchft.ProcessGroupNCCL(TIMEOUT)}
        for link in args.links:
            options = rsccl.Options(
                **{"network_transport" if link == "tcp" else "local_transport": link}
            )
            groups[f"rsccl over {link}"] = ProcessGroupRsccl(TIMEOUT, options)
    tensor = torch.ones(256, device=args.device)
    # The first turn loads libraries and kernels.
    for turn in range(-1, args.turns):
        for index, (name, group) in enumerate(groups.items()):
            address = f"{_launcher.LOOPBACK}:{port}/{index}/{turn}"
            os.environ["RSCCL_HOST_ID"] = f"host{rank}" if name.endswith("tcp") else "one"
            together.wait()
            began = time.perf_counter()
            # A new quorum also gives every replica another rank.
            group.configure(address, str(rank), (rank + turn) % args.ranks, args.ranks)
            configured = time.perf_counter()
            group.allreduce([tensor.fill_(1)], dist.AllreduceOptions()).wait()
            assert tensor[0].item() == args.ranks
            times.put((name, turn, configured - began, time.perf_counter() - began))
            # What a group frees in the background must not slow the next one down.
            time.sleep(0.5 * (args.device == "cuda" and name == "rsccl over nccl"))
    together.wait()
    for group in groups.values():
        group.abort()


def under_torchft(context, args):
    store, together = _launcher.serve_store(), context.Barrier(args.ranks, timeout=120)
    times, slowest = context.SimpleQueue(), {}
    given = args, store.port, together, times
    ranks = [context.Process(target=reconfigure, args=(rank, *given)) for rank in range(args.ranks)]
    for process in ranks:
        process.start()
    while any(process.is_alive() for process in ranks) or not times.empty():
        if times.empty():
            time.sleep(0.1)
            continue
        name, turn, *seconds = times.get()
        if turn >= 0:
            turns = slowest.setdefault(name, {})
            turns[turn] = list(map(max, turns.get(turn, seconds), seconds))
    print(f"| {args.ranks} replicas, in ms | `configure` | With an all-reduce |\n|---|--:|--:|")
    for name, turns in slowest.items():
        medians = (1e3 * statistics.median(column) for column in zip(*turns.values(), strict=True))
        print(f"| {name} |", *(f"{median:,.1f} |" for median in medians))
    if any(process.exitcode for process in ranks):
        raise SystemExit("a rank failed")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["kill", "torchft"])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--turns", type=int, default=11)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="for torchft")
    parser.add_argument("--links", nargs="+", choices=LINKS, default=LINKS, help="for CUDA")
    args = parser.parse_args()
    if args.ranks < (3 if args.what == "kill" else 2) or args.turns < 1:
        parser.error("it takes a turn or more, and three ranks for `kill` or two for `torchft`")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])
    (kill if args.what == "kill" else under_torchft)(context, args)


if __name__ == "__main__":
    main()
