"""What it takes to run several ranks on one machine, even one with fewer GPUs than ranks."""

from __future__ import annotations

import argparse
import contextlib
import faulthandler
import os
import shutil
import socket
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
import torch.multiprocessing

LOOPBACK = "127.0.0.1"
MPS_CONTROL = "nvidia-cuda-mps-control"
# Where Linux's `tcp_info` counts the bytes that were sent, and those of them that were repeats.
BYTE_COUNTS = struct.Struct("=200xQQ")


def gpu_count() -> int:
    """The number of GPUs. It asks NVML, so the caller can still fork or start MPS afterwards."""
    return torch.cuda.device_count()


def serve_store() -> dist.TCPStore:
    """A rendezvous store on a free loopback port, as torchrun's agent keeps for its ranks."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def rank_environment(rank: int, size: int, port: int) -> dict[str, str]:
    """The variables that torchrun would give `rank`, for a store from `serve_store`."""
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(size),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
    }


def shared_gpu_environment(rank: int) -> dict[str, str]:
    """The variables that let `rank` use a GPU that other ranks use too.

    NCCL refuses two ranks on one GPU unless they seem to be on different hosts, so it is told
    that they are, and talks over loopback. rsccl is told the truth, unless its own link between
    hosts is asked for.
    """
    host, apart = socket.gethostname(), f"{socket.gethostname()}-rank{rank}"
    if os.environ.get("RSCCL_NETWORK_TRANSPORT") == "tcp":
        host = apart
    return {
        "NCCL_HOSTID": apart,
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "RSCCL_HOST_ID": os.environ.get("RSCCL_HOST_ID", host),
    }


def nccl_sharing_environment(blocks: int) -> dict[str, str]:
    """The variables with which NCCL 2.30.3 or later joins ranks of one host that share a GPU.

    Each rank's kernels get up to `blocks`. Those of all ranks must fit the GPU at once.
    """
    sharing = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0"}
    return {**sharing, "NCCL_MAX_CTAS": str(blocks)}


@contextlib.contextmanager
def mps() -> Iterator[dict[str, str]]:
    """Runs a private MPS daemon, and yields the variables that make a process its client.

    Clients' kernels run side by side instead of in time slices. One client's crash can reach the
    others, so fault tests do not belong under it.
    """
    if shutil.which(MPS_CONTROL) is None:
        raise RuntimeError(f"MPS needs {MPS_CONTROL}, which is not on the PATH")
    with tempfile.TemporaryDirectory(prefix="mps-", ignore_cleanup_errors=True) as folder:
        client = {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        environment = {**os.environ, **client}
        subprocess.run([MPS_CONTROL, "-d"], env=environment, check=True, timeout=30)
        try:
            yield client
        finally:
            subprocess.run([MPS_CONTROL], input=b"quit\n", env=environment, timeout=60)


def bytes_sent() -> int:
    """What the kernel has sent on this process's TCP connections."""
    total = 0
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            connection = socket.socket(fileno=int(name))
            stack.callback(connection.detach)
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, BYTE_COUNTS.size)
            sent, repeated = BYTE_COUNTS.unpack(info)
            total += sent - repeated
    return total


RankMain = Callable[[int, argparse.Namespace], None]


def start_ranks(main: RankMain, args: argparse.Namespace) -> None:
    """Runs `main(rank, args)` on `args.ranks` new processes, under MPS if `args.mps`."""
    store = serve_store()
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(mps()) if args.mps else {}
        torch.multiprocessing.spawn(_enter_rank, (main, args, store.port, client), args.ranks)


def _enter_rank(
    rank: int, main: RankMain, args: argparse.Namespace, port: int, mps_client: dict[str, str]
) -> None:
    faulthandler.enable()
    os.environ.update({**rank_environment(rank, args.ranks, port), **mps_client})
    main(rank, args)
