"""One rank's part in a run. The default group is gloo's, and carries only figures and verdicts."""

from __future__ import annotations

import argparse
import importlib
import itertools
import os
import platform
import statistics
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rsccl import _launcher
from rsccl._bench import plot
from rsccl._bench.operations import OPERATIONS, Data, Prepared, is_right
from rsccl._bench.results import Case, Result, Table, to_json
from rsccl._bench.timing import Timer


def measure(args: argparse.Namespace) -> int:
    """Runs every case. Fails if any output was wrong, or if the first backend refused a call."""
    # The timed calls move zeros, which would shrink as no real data does.
    os.environ.setdefault("RSCCL_COMPRESSION", "off")
    device, shares_gpu = _take_device(args.device)
    timeout = timedelta(seconds=args.timeout)
    dist.init_process_group("gloo", timeout=timeout)
    if "fake" in args.backends:
        # Torch calls its do-nothing backend available, but only this module registers it.
        importlib.import_module("torch.testing._internal.distributed.fake_pg")
    groups = {name: dist.new_group(backend=name, timeout=timeout) for name in args.backends}
    reports = dist.get_rank() == 0
    setup = _describe(args, device, shares_gpu)
    table = Table(setup) if reports and args.json != "-" else None
    found = []
    for case in _cases(args):
        results = _compare(case, groups, device, args)
        found.append((case, results))
        if table is not None:
            table.add(case, results)
    if reports and args.json == "-":
        print(to_json(setup, found), end="", flush=True)
    elif reports and args.json is not None:
        Path(args.json).write_text(to_json(setup, found))
    if reports and args.plot is not None:
        plot.draw(args.plot, setup, found)
    dist.barrier()
    dist.destroy_process_group()
    return any(
        results[0].status != "ok" or any(result.status == "wrong" for result in results)
        for _, results in found
    )


def _take_device(kind: str) -> tuple[torch.device, bool]:
    if kind == "cpu":
        return torch.device("cpu"), False
    gpus = _launcher.gpu_count()
    shares_gpu = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > gpus
    if shares_gpu:
        os.environ.update(_launcher.shared_gpu_environment(int(os.environ["RANK"])))
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % gpus)
    torch.cuda.set_device(device)
    return device, shares_gpu


def _describe(args: argparse.Namespace, device: torch.device, shares_gpu: bool) -> dict[str, Any]:
    return {
        "ranks": dist.get_world_size(),
        "device": device.type,
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu_name(),
        "ranks_share_gpus": shares_gpu,
        "mps": "CUDA_MPS_PIPE_DIRECTORY" in os.environ,
        "torch": str(torch.__version__),
        "backends": args.backends,
        "repeats": args.repeats,
    }


def _cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{len(os.sched_getaffinity(0))} cores of {next(names, platform.machine())}"


def _cases(args: argparse.Namespace) -> Iterator[Case]:
    for op, mode in itertools.product(args.ops, args.modes):
        if op == "barrier":
            yield Case(op, args.dtypes[0], mode, 0)
            continue
        parts = dist.get_world_size() if OPERATIONS[op].divides else 1
        for dtype in args.dtypes:
            unit = getattr(torch, dtype).itemsize * parts
            for size in dict.fromkeys(max(size // unit, 1) * unit for size in args.sizes):
                yield Case(op, dtype, mode, size)


def _compare(
    case: Case, groups: dict[str, Any], device: torch.device, args: argparse.Namespace
) -> list[Result]:
    results = {name: Result(name) for name in groups}
    timers = {}
    for name, group in groups.items():
        if (call := _check(case, group, device, results[name])) is not None:
            timers[name] = Timer(call.run, case.mode == "async", device, args.seconds)
    # Backends take turns, so that a change in the machine's speed touches all of them alike.
    scale = 1e6 / OPERATIONS[case.op].trips
    for _, (name, timer) in itertools.product(range(args.repeats), timers.items()):
        latency, host_time = timer.turn()
        results[name].latency_us_by_turn.append(latency * scale)
        results[name].host_us_by_turn.append(host_time * scale)
    for name, timer in timers.items():
        if _check(case, groups[name], device, results[name]) is not None:
            results[name].calls_per_turn = timer.calls
            _summarize(case, results[name], results[args.backends[0]])
    return list(results.values())


def _check(case: Case, group: Any, device: torch.device, result: Result) -> Prepared | None:
    """Runs the case once on fresh inputs. Unless all ranks got it right, `result` says why not."""
    rank, size, dtype = dist.get_rank(), dist.get_world_size(), getattr(torch, case.dtype)
    data = Data(rank, size, case.bytes // dtype.itemsize, dtype, device)
    call = OPERATIONS[case.op].prepare(data, group=group, async_op=case.mode == "async")
    verdicts: list[Any] = [None] * size
    dist.all_gather_object(verdicts, _verdict(case, call, data, result.backend))
    for verdict in filter(None, verdicts):
        result.status, result.detail = verdict
        return None
    if call.output is not None:
        call.output.zero_()  # Repeated sums in place would overflow.
    return Prepared(call.run)


def _verdict(case: Case, call: Prepared, data: Data, backend: str) -> tuple[str, str] | None:
    if case.op == "send_recv" and backend == "gloo" and data.device.type == "cuda":
        return "refused", "gloo would read GPU memory as host memory"
    try:
        work = call.run()
        if case.mode == "async":
            work.wait()
    except (RuntimeError, TypeError, ValueError) as error:
        return "refused", str(error).partition("\n")[0]
    return None if is_right(call, data.size) else ("wrong", f"rank {data.rank}'s output")


def _summarize(case: Case, result: Result, first: Result) -> None:
    result.latency_us = statistics.median(result.latency_us_by_turn)
    result.host_us = statistics.median(result.host_us_by_turn)
    bus_bytes = case.bytes * OPERATIONS[case.op].bus_factor(dist.get_world_size())
    result.bus_gb_per_s = bus_bytes / result.latency_us / 1e3
    if first.latency_us and first.host_us:
        result.latency_ratio = result.latency_us / first.latency_us
        result.host_ratio = result.host_us / first.host_us
