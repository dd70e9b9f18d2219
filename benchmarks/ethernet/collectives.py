"""The time, CPU use and bytes on the wire of CUDA collectives between hosts, on rsccl and on nccl.

    python benchmarks/ethernet/sample.py sample.pt
    python benchmarks/ethernet/collectives.py sample.pt --ranks 2 --mps

Tensors repeat the sample, which gains rsccl nothing: it codes each 64 bytes apart. A size is that
of the whole tensor. Calls run back to back, and a time is the median of the turns' slowest ranks.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import teams
import torch
import torch.distributed as dist

from rsccl._launcher import bytes_sent

TEAMS = [
    "rsccl",
    "rsccl,RSCCL_COMPRESSION=off",
    "nccl",
    "nccl,NCCL_SOCKET_NTHREADS=2,NCCL_NSOCKS_PERTHREAD=2",
    "nccl,NCCL_MIN_NCHANNELS=4,NCCL_SOCKET_NTHREADS=1,NCCL_NSOCKS_PERTHREAD=1",
]
# What each operation carries in training and inference.
CONTENTS = {
    "all_reduce": "gradients",
    "all_gather": "weights",
    "reduce_scatter": "gradients",
    "send_recv": "activations",
}
OTHER_CONTENTS = [("reduce_scatter", "autocast gradients"), ("all_gather", "random bits")]
KIB = 1 << 10
samples: dict[str, torch.Tensor] = {}


def prepare(args: argparse.Namespace) -> None:
    samples.update(torch.load(args.sample, map_location="cuda"))
    # A product of bfloat16 matrices gives the gradient of a float32 weight.
    samples["autocast gradients"] = samples["gradients"].float()
    noise = torch.randint(-(1 << 15), 1 << 15, [1 << 20], dtype=torch.int16, device="cuda")
    samples["random bits"] = noise.view(torch.bfloat16)
    for operation in args.operations:
        measure(operation, CONTENTS[operation], KIB, 1)


def call_of(operation: str, content: str, size: int) -> Callable[[], object]:
    rank, ranks, sample = dist.get_rank(), dist.get_world_size(), samples[content]
    count = size // sample.itemsize // ranks
    # Ranks start a few rows apart, so that their values differ but are of like size.
    whole = sample.roll(576 * rank).repeat(count * ranks // len(sample) + 1)[: count * ranks]
    part, other = whole[:count].clone(), torch.empty_like(whole)
    across = (rank + ranks // 2) % ranks
    swap = [dist.P2POp(dist.isend, whole, across), dist.P2POp(dist.irecv, other, across)]
    return {
        # An average keeps the values' size from call to call.
        "all_reduce": lambda: dist.all_reduce(whole, dist.ReduceOp.AVG),
        "all_gather": lambda: dist.all_gather_into_tensor(other, part),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(part, whole),
        "send_recv": lambda: [work.wait() for work in dist.batch_isend_irecv(swap)],
    }[operation]


def measure(
    operation: str, content: str, size: int, calls: int, is_replayed: bool = False
) -> tuple[float, float, float]:
    """The seconds, the seconds of CPU and the bytes sent, for one call."""
    call = call_of(operation, content, size)
    call()
    graph = torch.cuda.CUDAGraph()
    if is_replayed:
        with torch.cuda.graph(graph):
            for _ in range(calls):
                call()
        graph.replay()
    torch.cuda.synchronize()
    sent = bytes_sent()
    dist.all_reduce(torch.zeros(1, device="cuda"))
    torch.cuda.synchronize()
    start, cpu = time.perf_counter(), time.process_time()
    for run in [graph.replay] if is_replayed else [call] * calls:
        run()
    torch.cuda.synchronize()
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    dist.all_reduce(torch.zeros(1, device="cuda"))
    torch.cuda.synchronize()
    return seconds / calls, cpu / calls, (bytes_sent() - sent) / calls


def compare(
    everyone: list[teams.Team],
    operation: str,
    content: str,
    size: int,
    turns: int,
    is_replayed: bool = False,
) -> None:
    calls = max(3, min(200, (128 << 20) // size))
    rounds = [
        [it.run(measure, operation, content, size, calls, is_replayed) for it in everyone]
        for _ in range(turns)
    ]
    cells = []
    for of_team in zip(*rounds, strict=True):
        seconds = statistics.median(max(rank[0] for rank in turn) for turn in of_team)
        cpu, sent = (
            statistics.median(statistics.mean(rank[i] for rank in turn) for turn in of_team)
            for i in (1, 2)
        )
        cells.append(f"{seconds * 1e6:8.0f} {cpu / seconds:4.1f} {sent / size:5.3f}")
    label = "in a graph" if is_replayed else content
    print(f"{operation:15}{label:19}{size // KIB:6} |{' |'.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sample", help="a file from sample.py")
    teams.add_arguments(parser, TEAMS)
    parser.add_argument("--operations", nargs="+", choices=CONTENTS, default=list(CONTENTS))
    parser.add_argument("--kib", type=int, nargs="+", default=[8, 64, 256, KIB, 8 * KIB, 64 * KIB])
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    teams.hold_to_rate(args)
    with teams.started(args, prepare) as everyone:
        print("KiB, then for each: microseconds, cores in use a rank, bytes sent a rank / size")
        for operation in args.operations:
            compare(everyone, operation, CONTENTS[operation], min(args.kib) * KIB, args.turns, True)
            for kib in args.kib:
                compare(everyone, operation, CONTENTS[operation], kib * KIB, args.turns)
        for operation, content in OTHER_CONTENTS:
            compare(everyone, operation, content, max(args.kib) * KIB, 1)


if __name__ == "__main__":
    main()
