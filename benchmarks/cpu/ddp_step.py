"""Times a DistributedDataParallel step of a model that is mostly weights, on rsccl and on gloo.

torchrun --standalone --nproc-per-node 2 benchmarks/cpu/ddp_step.py
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

# Left to DDP, this import would hold the default group for good, and gloo can then abort at exit.
import torch.distributed.nn
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

BACKENDS = ("rsccl", "gloo")


def make_step(
    backend: str, args: argparse.Namespace, is_silent: bool = False
) -> Callable[[], float]:
    """A step that returns its loss. A silent one does all but communicate."""
    torch.manual_seed(0)
    layers = ([nn.Linear(args.width, args.width), nn.ReLU()] for _ in range(args.layers))
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(*(module for layer in layers for module in layer)),
        process_group=dist.new_group(backend=backend),
        gradient_as_bucket_view=True,
    )
    if is_silent:
        model.register_comm_hook(None, noop_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    batch = torch.randn(args.batch, args.width)

    def step() -> float:
        optimizer.zero_grad(set_to_none=False)
        loss = nn.functional.mse_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--width", type=int, default=1024, help="of each linear layer")
    parser.add_argument("--layers", type=int, default=24, help="linear layers")
    parser.add_argument("--batch", type=int, default=4, help="rows for each rank")
    parser.add_argument("--steps", type=int, default=30, help="for each backend, in turn")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    steps = {name: make_step(name, args) for name in BACKENDS}
    steps["no communication"] = make_step("gloo", args, is_silent=True)

    times: dict[str, list[float]] = {name: [] for name in steps}
    losses = {}
    for _ in range(args.steps):
        for name, step in steps.items():
            dist.barrier()
            start = time.perf_counter()
            losses[name] = step()
            times[name].append(time.perf_counter() - start)
    torch.testing.assert_close(losses["rsccl"], losses["gloo"], rtol=1e-4, atol=0)
    if dist.get_rank() == 0:
        mebibytes = 4 * args.layers * args.width * (args.width + 1) / 2**20
        print(f"{dist.get_world_size()} ranks, {mebibytes:.0f} MiB of gradients, median step:")
        for name, seconds in times.items():
            print(f"{name:>18} {statistics.median(seconds) * 1e3:8.1f} ms")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
