"""Programs in which rank 1 hangs, or goes astray. A comment marks each line that must be shown."""

import ctypes
import json
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

from faults.common import during_the_next_wait
from harness.commands import python

FOR_EVER = 3600


def line(mark, file=__file__):
    """How a stack shows the line of `file` that ends with this comment."""
    lines = Path(file).read_text().splitlines()
    [number] = [n for n, text in enumerate(lines, 1) if text.endswith(f"# {mark}")]
    return f"{file}:{number} in "


def status(*args, check=True):
    return python("-m", "rsccl", "status", *args, check=check)


def states(pid):
    return json.loads(status(pid, "--json").stdout)["states"]


def step(me):
    dist.all_reduce(torch.ones(4))  # waits


class _Samples(torch.utils.data.Dataset):
    def __init__(self, hangs):
        self.hangs = hangs

    def __len__(self):
        return 1

    def __getitem__(self, index):
        if self.hangs:
            time.sleep(FOR_EVER)  # reads
        return index


def stuck_loader(me):
    for _ in torch.utils.data.DataLoader(_Samples(hangs=me.rank == 1)):  # loads
        step(me)


def skipped_collective(me):
    if me.rank != 1:
        step(me)
    dist.barrier(me.state["other"])  # goes on


def deadlock(me):
    first, second, both_hold = threading.Lock(), threading.Lock(), threading.Barrier(2)

    def log():
        with second:
            both_hold.wait()
            first.acquire()  # wants the first

    if me.rank == 1:
        threading.Thread(target=log, daemon=True).start()
        with first:
            both_hold.wait()
            second.acquire()  # wants the second
    step(me)


def gil_held(me):
    def decode(secret="hunter2"):
        # Unlike `CDLL`, this keeps the GIL during the call.
        ctypes.PyDLL(None).sleep(FOR_EVER)  # holds the GIL

    if me.rank == 1:
        during_the_next_wait(decode).join()  # joins
    step(me)


# What must be shown of rank 1, in this order.
SHOWN = {
    stuck_loader: [f"main thread: {line('reads')}", f"called from {line('loads')}"],
    skipped_collective: [f"main thread: {line('goes on')}"],
    deadlock: [
        f"main thread: {line('wants the second')}",
        f"another thread: {line('wants the first')}",
    ],
    gil_held: [
        f"main thread: {line('joins')}",
        f"another thread, with the GIL: {line('holds the GIL')}",
    ],
}
