"""`rsccl doctor`: what rsccl finds on this machine, whether it works, and how to mend it."""

from __future__ import annotations

import argparse
import difflib
import multiprocessing
import os
import platform
import resource
import sys
import textwrap
import time
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from types import ModuleType

import torch
import torch.distributed as dist

import rsccl
from rsccl import _launcher, _replace

SETTINGS = [
    "RSCCL_ALGO",
    "RSCCL_COMPRESSION",
    "RSCCL_HOST_ID",
    "RSCCL_LOCAL_TRANSPORT",
    "RSCCL_LOG",
    "RSCCL_NCCL_TIMEOUT",
    "RSCCL_NETWORK_TRANSPORT",
    "RSCCL_REPLACE",
    "RSCCL_SOCKET_IFNAME",
    "RSCCL_TORCH_DIR",
    "RSCCL_TRACE_DIR",
    "RSCCL_TUNING_FILE",
]
RELATED_SETTINGS = ("RSCCL_", "NCCL_", "TORCH_NCCL_", "GLOO_SOCKET_IFNAME", "MASTER_ADDR")
FEWEST_DESCRIPTORS = 1024
RANKS = 2
SELF_TEST_SECONDS = 90
LABEL_WIDTH = 15


class _Report:
    def __init__(self) -> None:
        self.problems = 0

    def note(self, label: str, text: str) -> None:
        lines = textwrap.indent(text, " " * LABEL_WIDTH).lstrip()
        print(f"{label:<{LABEL_WIDTH}}{lines}", flush=True)

    def problem(self, label: str, text: object, remedy: str | None = None) -> None:
        self.problems += 1
        self.note(label, f"PROBLEM: {text}" + (f"\nTo mend it: {remedy}" if remedy else ""))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-self-test", action="store_true", help="start no ranks")


def run(args: argparse.Namespace) -> int:
    report = _Report()
    report.note("python", f"{platform.python_version()} at {sys.executable}")
    built_with = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    report.note("torch", f"{torch.__version__}, built with {built_with}")
    native = _check_extension(report)
    _check_settings(report)
    if native is not None:
        _check_machine(report, native)
        has_gpu = _check_gpus(report, native)
        if not args.no_self_test:
            _self_test(report, ["CPU", "CPU, TCP", *(["GPU"] if has_gpu else [])])
    plural = "" if report.problems == 1 else "s"
    print(f"\n{report.problems or 'No'} problem{plural} found.")
    return 1 if report.problems else 0


def _check_extension(report: _Report) -> ModuleType | None:
    try:
        from rsccl._extension import SHIM, native
        from rsccl._shim.compiler import PREBUILT
    except (ImportError, ValueError) as error:
        report.problem("rsccl", error)
        return None
    report.note("rsccl", f"{native.VERSION} at {os.path.dirname(rsccl.__file__)}")
    report.note(
        "shim", f"{'came with rsccl' if SHIM.parent == PREBUILT else 'compiled here'}: {SHIM}"
    )
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD") == "0":
        report.note("", "TORCH_DEVICE_BACKEND_AUTOLOAD=0, so programs must `import rsccl`")
    return native


def _check_settings(report: _Report) -> None:
    given = {k: v for k, v in sorted(os.environ.items()) if k.startswith(RELATED_SETTINGS)}
    report.note("settings", "\n".join(f"{k}={v}" for k, v in given.items()) or "none")
    try:
        _replace.replaced_names()
    except ValueError as error:
        report.problem("", error)
    for name in given:
        if name.startswith("RSCCL_") and name not in SETTINGS:
            close = difflib.get_close_matches(name, SETTINGS, n=1, cutoff=0.8)
            remedy = f"rename it to {close[0]}" if close else f"use one of {', '.join(SETTINGS)}"
            report.problem("", f"rsccl has no setting {name}", remedy)


def _check_machine(report: _Report, native: ModuleType) -> None:
    cores = len(os.sched_getaffinity(0))
    report.note("host", f"{platform.node()}, {platform.machine()}, {cores} cores")
    report.note("host id", f"{native.host_id()}; ranks with the same one share memory")
    try:
        ip, interface, reason = native.local_address()
        report.note("network", f"{ip} on {interface}, because {reason}")
    except ValueError as error:
        report.problem("network", error, "name one of those, or unset the variable")
    try:
        report.note("between hosts", f"CUDA tensors would move over {native.network_path()}")
    except ValueError as error:
        report.problem("links", error)
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= descriptors < FEWEST_DESCRIPTORS:
        report.problem("descriptors", f"the limit is {descriptors}", "raise it with `ulimit -n`")
    traces = native.trace_directory()
    nearest = next(path for path in [traces, *traces.absolute().parents] if path.exists())
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        report.note("traces", str(traces))
    else:
        report.problem("traces", f"cannot write to {traces}", "set RSCCL_TRACE_DIR")


def _check_gpus(report: _Report, native: ModuleType) -> bool:
    if not torch.cuda.is_available():
        if os.path.exists("/dev/nvidiactl") and "CUDA_VISIBLE_DEVICES" not in os.environ:
            remedy = "install a torch whose CUDA version the driver supports (see nvidia-smi)"
            report.problem("GPUs", "an NVIDIA driver is loaded, but torch sees no GPU", remedy)
        else:
            report.note("GPUs", "none that torch can use; CPU tensors do not need one")
        return False
    names = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
    report.note("GPUs", "\n".join(f"{index}: {name}" for index, name in enumerate(names)))
    try:
        version = ".".join(map(str, native.nccl_version()))
    except OSError as error:
        report.problem("NCCL", error, "reinstall torch, whose CUDA wheels bring NCCL")
        return False
    report.note("NCCL", version)
    return True


def _self_test(report: _Report, paths: list[str]) -> None:
    """Runs ranks on this host that take each of `paths` in turn."""
    store, context = _launcher.serve_store(), multiprocessing.get_context("spawn")
    pipes, processes = [], []
    for rank in range(RANKS):
        ours, theirs = context.Pipe(duplex=False)
        processes.append(context.Process(target=_rank, args=(rank, store.port, paths, theirs)))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    try:
        for path in paths:
            deadline = time.monotonic() + SELF_TEST_SECONDS
            answers = [_answer(pipe, deadline) for pipe in pipes]
            if failures := [text for is_right, text in answers if not is_right]:
                remedy = "for more detail, run again with RSCCL_LOG=debug (and NCCL_DEBUG=INFO)"
                report.problem(f"test {path}", f"{failures[0]}\n{remedy}")
                return
            report.note(f"test {path}", f"passed on {RANKS} ranks\n{answers[0][1]}".strip())
    finally:
        for process in processes:
            process.join(2)
            process.kill()


def _answer(pipe: Connection, deadline: float) -> tuple[bool, str]:
    if not wait([pipe], max(deadline - time.monotonic(), 0)):
        return False, f"a rank did not finish in {SELF_TEST_SECONDS} s"
    try:
        is_right, text = pipe.recv()
    except EOFError:
        return False, "a rank crashed"
    return is_right, text


def _rank(rank: int, port: int, paths: list[str], pipe: Connection) -> None:
    os.environ.update(_launcher.rank_environment(rank, RANKS, port))
    if 0 < _launcher.gpu_count() < RANKS:
        os.environ.update(_launcher.shared_gpu_environment(rank))
    try:
        dist.init_process_group("rsccl", timeout=timedelta(seconds=SELF_TEST_SECONDS / 2))
        for path in paths:
            pipe.send((True, _exercise(rank, path)))
        dist.destroy_process_group()
    except Exception as error:
        pipe.send((False, str(error)))


def _exercise(rank: int, path: str) -> str:
    """Checks a small and a large sum and a transfer, and says what carried them."""
    device = (
        torch.device("cuda", rank % _launcher.gpu_count()) if path == "GPU" else torch.device("cpu")
    )
    options = rsccl.Options(shared_memory_bytes=0 if path.endswith("TCP") else None)
    group = dist.new_group(pg_options=options)
    for count in (3, 1 << 20):
        ramp = torch.arange(count, dtype=torch.float32, device=device)
        total, received = ramp + rank, torch.empty_like(ramp)
        dist.all_reduce(total, group=group)
        if rank == 0:
            dist.send(total, 1, group=group)
        else:
            dist.recv(received, 0, group=group)
        if not torch.equal(received if rank else total, 2 * ramp + 1):
            raise ValueError(f"the sum of {count} numbers came out wrong on rank {rank}")
    return "" if path == "GPU" else str(group._get_backend(device)._describe())
