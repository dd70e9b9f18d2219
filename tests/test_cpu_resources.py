"""What the CPU transport costs a process: memory, sockets and time on a core."""

import os
import re
import resource
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from faults.common import descriptors

MIB = 1 << 20


def _on(hosts):
    return lambda rank: {"RSCCL_HOST_ID": str(hosts[rank])}


def _status(field, task="self"):
    return int(re.search(rf"^{field}:\s+(\d+)", Path(f"/proc/{task}/status").read_text(), re.M)[1])


def _run_everything(me, whole, other):
    part = other.chunk(me.size)[0]
    dist.all_reduce(whole)
    dist.all_reduce(whole.view(torch.bfloat16), async_op=True).wait()
    dist.reduce(whole, 1)
    dist.broadcast(whole, 1)
    dist.reduce_scatter_tensor(part, whole)
    dist.all_gather_into_tensor(whole, part)
    dist.all_to_all_single(other, whole)
    send = dist.isend(whole, (me.rank + 1) % me.size)
    dist.recv(other, (me.rank - 1) % me.size)
    send.wait()


def _extra_mib(me, sizes):
    """The peak of resident memory beyond the tensors, once each size has run."""
    tensors = torch.zeros(2, max(sizes) * MIB // 4).zero_()
    _run_everything(me, *tensors[:, : me.size])
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, peaks = _status("VmHWM"), []
    for size in sizes:
        _run_everything(me, *tensors[:, : size * MIB // 4 // me.size * me.size])
        peaks.append((_status("VmHWM") - before) / 1024)
    return peaks


@pytest.mark.parametrize("hosts", [[0, 0], [0, 0, 1]], ids=["one host", "two hosts"])
def test_extra_memory_does_not_grow_with_the_tensor(launch, hosts):
    for small, large in launch(len(hosts), env=_on(hosts)).run(_extra_mib, [25, 250]):
        assert small < 8
        # A connection takes its buffers for compression whenever it first seems slow.
        assert large - small < 2


def _sockets_for_an_all_reduce(me):
    def sockets():
        return {target for target in descriptors().values() if "socket:" in target}

    def meet(key):
        store.set(f"{key} {me.rank}", "")
        store.wait([f"{key} {rank}" for rank in range(me.size)])

    store = dist.distributed_c10d._get_default_store()
    meet("joined")
    # The control thread opens its own links just after joining.
    before = set()
    while (now := sockets()) != before:
        before = now
        time.sleep(1)
    meet("counted")
    for count in (1, MIB):
        dist.all_reduce(torch.ones(count))
    return len(sockets() - before)


def test_an_all_reduce_connects_to_a_logarithmic_number_of_hosts(launch):
    assert launch(8, env=_on(range(8))).run(_sockets_for_an_all_reduce) == [3] * 8


def _wake_ups_when_idle(me):
    def wake_ups():
        tasks = (f"self/task/{task}" for task in os.listdir("/proc/self/task"))
        names = {task: Path(f"/proc/{task}/comm").read_text().strip() for task in tasks}
        ours = (task for task, name in names.items() if name in ("rsccl-cpu", "rsccl-tcp"))
        switches = ("voluntary_ctxt_switches", "nonvoluntary_ctxt_switches")
        return {names[task]: [_status(kind, task) for kind in switches] for task in ours}

    _run_everything(me, *torch.zeros(2, 6 * MIB // 4))
    time.sleep(1)
    before = wake_ups()
    time.sleep(0.5)
    return before, wake_ups()


def test_the_threads_of_an_idle_group_never_run(launch):
    for before, after in launch(3, env=_on([0, 0, 1])).run(_wake_ups_when_idle):
        assert sorted(before) == ["rsccl-cpu", "rsccl-tcp"]
        assert after == before


def _join_without_memory(me):
    if me.rank == 2:
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
    me.init()
    total = torch.ones(MIB)
    dist.all_reduce(total)
    return total.unique().item(), dist.group.WORLD._get_backend(me.device)._describe()


def test_a_rank_that_gets_no_shared_memory_is_reached_over_tcp(launch):
    totals, routes = zip(*launch(3, backend=None).run(_join_without_memory), strict=True)
    assert totals == (3, 3, 3)
    assert "rank 1: shared memory" in routes[0]
    assert "this rank's shared memory could not be reserved: File too large" in routes[2]
