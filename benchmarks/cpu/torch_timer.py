"""One rank that times calls through torch.distributed, as compare.py directs."""

from __future__ import annotations

import gc
import os
import socket
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # Registers a backend that does nothing.

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@cache
def buffers(dtype: str, size: int) -> list[torch.Tensor]:
    kind = getattr(torch, dtype)
    return [torch.zeros(size // kind.itemsize // SIZE * SIZE, dtype=kind) for _ in range(2)]


def prepare(
    op: str, whole: torch.Tensor, other: torch.Tensor, group: dist.ProcessGroup, is_async: bool
) -> list[Callable[[], dist.Work]]:
    """The calls that make up one run of `op`."""
    if op == "send_recv":
        peer = RANK ^ 1
        send, recv = (dist.isend, dist.irecv) if is_async else (dist.send, dist.recv)
        trip = [lambda: send(whole, peer, group), lambda: recv(other, peer, group)]
        return [] if peer == SIZE else trip if peer > RANK else trip[::-1]
    part = other[: len(other) // SIZE]
    calls = {
        "all_reduce": lambda: dist.all_reduce(whole, group=group, async_op=is_async),
        "all_gather": lambda: all_gather(whole, part, group=group, async_op=is_async),
        "reduce_scatter": lambda: reduce_scatter(part, whole, group=group, async_op=is_async),
        "broadcast": lambda: dist.broadcast(whole, 0, group=group, async_op=is_async),
        "all_to_all": lambda: dist.all_to_all_single(other, whole, group=group, async_op=is_async),
    }
    return [calls[op]]


def seconds(calls: list[Callable[[], dist.Work]], is_async: bool) -> float:
    start = time.perf_counter()
    if is_async:
        for call in calls:
            call().wait()
    else:
        for call in calls:
            call()
    return time.perf_counter() - start


def main(backends: str, address: str) -> None:
    store = dist.FileStore(str(Path(address).with_name("store")), SIZE)
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=SIZE)
    groups = {name: dist.new_group(backend=name) for name in backends.split(",")}
    gc.disable()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        for line in connection.makefile():
            backend, op, dtype, mode, size, count = line.split()
            group, is_async = groups[backend], mode == "async"
            run = prepare(op, *buffers(dtype, int(size)), group, is_async)
            timed = run * int(count)
            seconds(run * (int(count) // 8 + 1), is_async)
            dist.barrier(group)
            connection.sendall(f"{seconds(timed, is_async)}\n".encode())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
