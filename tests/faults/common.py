"""What the fault tests share. Functions whose first argument is `me` run on a rank."""

import collections
import contextlib
import dataclasses
import functools
import gc
import os
import signal
import socket
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

LAYOUTS = {
    "shm": lambda rank: {"RSCCL_HOST_ID": "one"},
    "tcp": lambda rank: {"RSCCL_HOST_ID": f"host{rank}"},
    "pairs": lambda rank: {"RSCCL_HOST_ID": f"host{rank // 2}"},
}
# Far below the group's timeout, and far above what a loaded machine needs. The chaos run reports
# the real times.
PROMPT = 10


@dataclasses.dataclass
class Raised:
    type: type
    message: str
    seconds: float
    at: float
    """By `time.monotonic`, which the processes of a machine share."""


def caught(me, function, *args, **kwargs):
    """What `function(me, ...)` raises, or None."""
    began = time.monotonic()
    try:
        function(me, *args, **kwargs)
    except (Exception, KeyboardInterrupt) as error:
        now = time.monotonic()
        return Raised(type(error), str(error), now - began, now)
    return None


def expect(outcomes, *phrases, within=PROMPT):
    """Checks that each of `outcomes` is torch's backend error, with all of `phrases`."""
    for outcome in outcomes:
        assert outcome is not None, f"a rank did not raise: {outcomes}"
        assert issubclass(outcome.type, dist.DistBackendError), outcome
        assert all(phrase in outcome.message for phrase in phrases), outcome.message
        assert outcome.seconds < within, outcome


def all_reduce(me, count=4, group=None):
    """Sums ones on the default group, or on the one that `me.state` has under that key."""
    tensor = torch.ones(count)
    dist.all_reduce(tensor, group=me.state[group] if group else None)
    return tensor[0].item()


def barrier(me):
    dist.barrier()


def forever(me, count=4):
    while True:
        all_reduce(me, count)


def set_timeout(me, seconds, group=None):
    """Shortens the timeout after set-up, which a loaded machine may take long over."""
    group = me.state[group] if group else dist.group.WORLD
    group._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=seconds))


def new_group(me, key, members):
    me.state[key] = dist.new_group(members, timeout=me.timeout)


def still_holds(me, value):
    """Whether `me.state["tensor"]` is all `value` once a late write has had time to land."""
    time.sleep(0.5)
    return bool((me.state["tensor"] == value).all())


def holdings(me):
    """The threads, descriptors and shared mappings of the process."""
    # Collections then skip all that importing torch made.
    me.cached("frozen", gc.freeze)
    gc.collect()
    maps = Path("/proc/self/maps").read_text().splitlines()
    return {
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "shared mappings": sum("memfd:" in line or "/dev/shm" in line for line in maps),
    }


def descriptors():
    """What each descriptor of the process is, but for those that another thread is closing."""
    targets = {}
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            targets[int(fd)] = os.readlink(f"/proc/self/fd/{fd}")
    return targets


def tcp_sockets():
    """A copy of each TCP socket of the process, open until the next is taken."""
    for fd, target in descriptors().items():
        if not target.startswith("socket:"):
            continue
        try:
            copy = os.dup(fd)
        except OSError:  # It has been closed since.
            continue
        if os.readlink(f"/proc/self/fd/{copy}") != target:  # Its number has been taken again.
            os.close(copy)
            continue
        with socket.socket(fileno=copy) as found:
            if found.family != socket.AF_UNIX:
                yield found


def holdings_by_name(me):
    """How many threads have each name, and how many descriptors are of each kind."""
    names = [target.partition(":[")[0] for target in descriptors().values()]
    for each in tcp_sockets():
        listens = each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        names.append("TCP listener" if listens else "TCP connection")
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            names.append((thread / "comm").read_text().strip())
    return collections.Counter(names)


def excess(me, baseline):
    """What the process holds beyond `baseline`, once its threads have had time to end."""
    deadline = time.monotonic() + PROMPT
    while True:
        more = {key: n - baseline[key] for key, n in holdings(me).items() if n > baseline[key]}
        if not more or time.monotonic() > deadline:
            return more
        time.sleep(0.05)


def wait_of_all_reduce(tensor, is_async):
    """The last step of an all-reduce. Torch's steps before it let go of the GIL too."""
    if is_async:
        return dist.all_reduce(tensor, async_op=True).wait
    options = dist.AllreduceOptions()
    options.asyncOp = False
    return functools.partial(dist.group.WORLD.allreduce, [tensor], options)


def during_the_next_wait(act):
    """Starts a thread that calls `act` only once this one has let go of the GIL."""
    usual, may_act = sys.getswitchinterval(), threading.Lock()

    def run():
        may_act.acquire()
        sys.setswitchinterval(usual)
        act()

    sys.setswitchinterval(PROMPT)
    may_act.acquire()
    (thread := threading.Thread(target=run, daemon=True)).start()
    may_act.release()
    return thread


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def eventually(condition):
    deadline = time.monotonic() + PROMPT
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
