"""The time and peak GPU memory of an FSDP2 training step, on rsccl and on nccl.

    python benchmarks/fsdp2_step.py --ranks 2 --mps

The backends take turns in the same processes. Each turn builds the model anew, so that its peak
is its own. Memory that NCCL takes for itself is not counted; it is the same library under both.
"""

import argparse
import gc
import json
import os
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from rsccl import _launcher

BACKENDS = ("rsccl", "nccl")
WARM_UP_STEPS = 3
MIB = 1 << 20


def build(args, mesh):
    torch.manual_seed(0)
    shape = {"d_model": args.width, "nhead": args.width // 64, "dim_feedforward": 4 * args.width}
    with torch.device("cuda"):
        layers = [
            nn.TransformerEncoderLayer(**shape, dropout=0, batch_first=True, norm_first=True)
            for _ in range(args.layers)
        ]
    model = nn.Sequential(*layers)
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return model


def turn(args, mesh):
    model = build(args, mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    torch.manual_seed(dist.get_rank())
    batch = torch.randn(args.batch, 256, args.width, device="cuda")

    def steps(count):
        for _ in range(count):
            loss = model(batch).float().square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        return loss.item()

    steps(WARM_UP_STEPS)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    dist.barrier()
    start = time.perf_counter()
    loss = steps(args.steps)
    return {
        "step_ms": (time.perf_counter() - start) / args.steps * 1e3,
        "peak_allocated_mib": torch.cuda.max_memory_allocated() / MIB,
        "peak_reserved_mib": torch.cuda.max_memory_reserved() / MIB,
        "loss": loss,
    }


def run_rank(rank, args):
    gpus = _launcher.gpu_count()
    if args.ranks > gpus:
        os.environ.update(_launcher.shared_gpu_environment(rank))
    torch.cuda.set_device(rank % gpus)
    dist.init_process_group("gloo")
    meshes = {n: DeviceMesh.from_group(dist.new_group(backend=n), "cuda") for n in BACKENDS}
    turns = {name: [] for name in BACKENDS}
    for repeat in range(args.repeats):
        for name in BACKENDS[:: -1 if repeat % 2 else 1]:
            figures = turn(args, meshes[name])
            gc.collect()
            torch.cuda.empty_cache()
            largest = torch.tensor(list(figures.values()), dtype=torch.float64)
            dist.all_reduce(largest, dist.ReduceOp.MAX)
            turns[name].append(dict(zip(figures, largest.tolist(), strict=True)))
    if rank == 0:
        report(args, turns, shares_gpu=args.ranks > gpus)
    dist.destroy_process_group()


def report(args, turns, shares_gpu):
    gpu = torch.cuda.get_device_name()
    print(f"{args.ranks} ranks on {gpu}, torch {torch.__version__}; medians of {args.repeats}")
    if shares_gpu:
        print("Ranks share a GPU, and NCCL uses sockets: no GPU link is measured.")
    print(f"{'':20}{BACKENDS[0]:>10}{BACKENDS[1]:>10}{'ratio':>8}")
    for figure in turns[BACKENDS[0]][0]:
        ours, theirs = (statistics.median(t[figure] for t in turns[name]) for name in BACKENDS)
        print(f"{figure:20}{ours:10.3f}{theirs:10.3f}{ours / theirs:8.3f}")
    if args.json:
        setup = {**vars(args), "gpu": gpu, "torch": torch.__version__}
        Path(args.json).write_text(json.dumps({"version": 1, "setup": setup, "turns": turns}))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    defaults = {"ranks": 2, "width": 512, "layers": 8, "batch": 8, "steps": 8, "repeats": 5}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--mps", action="store_true", help="for ranks that share a GPU")
    parser.add_argument("--json", metavar="FILE", help="also write every turn's figures")
    args = parser.parse_args()
    if min(getattr(args, name) for name in defaults) < 1 or args.width % 64:
        parser.error("every number must be above zero, and the width a multiple of 64")
    if _launcher.gpu_count() == 0:
        sys.exit("this benchmark needs a GPU")
    _launcher.start_ranks(run_rank, args)


if __name__ == "__main__":
    main()
