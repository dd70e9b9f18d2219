"""What runs inside a rank process."""

import dataclasses
import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

DUMP_STACKS = signal.SIGUSR1


@dataclasses.dataclass
class Rank:
    """The first argument of every function that runs on a rank."""

    rank: int
    size: int
    device: torch.device
    backend: str | None
    timeout: timedelta
    state: dict = dataclasses.field(default_factory=dict)
    """Lasts as long as the process."""

    @property
    def reference(self):
        """The name of torch's own backend for this device."""
        return "nccl" if self.device.type == "cuda" else "gloo"

    def init(self, backend="rsccl", **kwargs):
        """Makes the default group, for ranks that were started with `backend=None`."""
        dist.init_process_group(backend, **{"timeout": self.timeout, **kwargs})

    def cached(self, key, make):
        """`make()`, once for each process: a GPU communicator takes a second to create."""
        if key not in self.state:
            self.state[key] = make()
        return self.state[key]

    def group(self, backend):
        """A second group of all ranks, kept for later tests."""
        return self.cached(
            ("group", backend), lambda: dist.new_group(backend=backend, timeout=self.timeout)
        )

    def tensor(self, data, dtype=None):
        return torch.tensor(data, dtype=dtype, device=self.device)


def serve(me, pipe, environment, log):
    """Runs the functions that arrive through `pipe` until it is told to leave."""
    with open(log, "ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.stdout.reconfigure(line_buffering=True)
    faulthandler.enable()
    faulthandler.register(DUMP_STACKS)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    gc.freeze()  # Collections then pass over torch's own objects.
    while message := pipe.recv_bytes():
        pipe.send_bytes(_answer(me, message))


def _answer(me, message):
    try:
        function, args, kwargs = pickle.loads(message)
        return pickle.dumps(("returned", function(me, *args, **kwargs)))
    except pytest.skip.Exception as skip:
        return pickle.dumps(("skipped", skip.msg))
    except BaseException:
        return pickle.dumps(("raised", traceback.format_exc()))


def _end_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)


def enter(me, set_device):
    if me.device.type == "cuda" and set_device:
        torch.cuda.set_device(me.device)
    if me.backend is not None:
        me.init(me.backend)


def take_first_gpu(me):
    me.device = torch.device("cuda", 0)
    torch.cuda.set_device(me.device)


def destroy(me):
    gc.collect()  # Gloo can hang if a DDP model is the last to let go of its group.
    if dist.is_initialized():
        dist.destroy_process_group()


def move_to_store(me, port):
    destroy(me)
    os.environ["MASTER_PORT"] = str(port)
