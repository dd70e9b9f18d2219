"""Seeded kills, stops and joins during DDP, on CPU ranks in network namespaces and on a GPU.

    CHAOS_KILLS=300 pytest tests/healing/test_elastic_chaos.py -s

The faults are the same in every run, but for the instant at which a signal lands.
"""

import collections
import copy
import dataclasses
import functools
import hashlib
import itertools
import json
import os
import random
import signal
import socket
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rsccl
from faults import namespaces
from faults.common import excess, holdings, holdings_by_name
from rsccl import _launcher, _native
from rsccl._elastic.roster import Roster

KILLS = os.environ.get("CHAOS_KILLS")
SEED = int(os.environ.get("CHAOS_SEED", "0"))
HOSTS, FEWEST, MOST = 3, 3, 5
# No recovery takes this long, however loaded the machine is.
HANG = 90
KILL = {"kill_several": 6, "kill_again_while_they_meet": 4, "kill_while_one_joins": 4}


def _layers(device):
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8), nn.Linear(8, 1)).to(device)


def _loss(model, step, rank):
    inputs = torch.randn(4, 8, generator=torch.Generator().manual_seed(100 * step + rank))
    inputs = inputs.to(next(model.parameters()).device)
    return (model(inputs) - inputs.sum(1, keepdim=True).tanh()).square().mean()


def _check_gradients(model, reference, step):
    """Works out alone what all ranks should have got together."""
    reference.load_state_dict(model.module.state_dict())
    reference.zero_grad()
    size = dist.get_world_size()
    (sum(_loss(reference, step, rank) for rank in range(size)) / size).backward()
    ours, right = (
        torch.cat([it.grad.flatten() for it in m.parameters()]) for m in (model, reference)
    )
    assert torch.allclose(ours, right, atol=1e-4), f"wrong gradients in step {step}"


def _write(path, value):
    (partial := path.with_name(f"{path.name}.partial")).write_text(json.dumps(value))
    partial.replace(path)


def _prepare(me, device, host):
    if host is not None:
        namespaces.move_in(me, host)
    me.device = torch.device(device)
    os.environ["NCCL_HOSTID"] = os.environ.get("NCCL_HOSTID", "").format(pid=os.getpid())
    torch.manual_seed(os.getpid())
    _loss(_layers(me.device), 0, 0).backward()


def _noting_blame(folder):
    """Has every error that the job heals from written down, with the handles that it lists."""

    def note(handles, error):
        blamed = [handles[rank] for rank in _native.lost_ranks(str(error))]
        with open(folder / f"{os.getpid()}.blame", "a") as file:
            print(json.dumps([blamed, str(error)]), file=file)

    meet, attempt = Roster.meet, Roster._try

    def noting_meet(roster, lost):
        note(roster.formed.handles, rsccl._reforming.failure_of(roster._backend))
        return meet(roster, lost)

    def noting_try(roster, generation):
        note(generation.handles, error := attempt(roster, generation))
        return error

    return mock.patch.multiple(Roster, meet=noting_meet, _try=noting_try)


def _train(me, address, folder, timeout):
    store = dist.TCPStore(*address)
    baseline = holdings(me)
    job = rsccl.elastic.Job(store, timeout=timedelta(seconds=timeout))
    _write(folder / f"{os.getpid()}.handle", rsccl.Communicator.of().handle())
    reference = _layers(me.device)
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(reference), bucket_cap_mb=0.0005)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    is_last = me.tensor([0])

    def backward(step):
        optimizer.zero_grad()
        _loss(model, step, dist.get_rank()).backward()
        # Workers see the file at different times, and must stop at one step.
        dist.all_reduce(is_last.fill_((folder / "last").exists()))

    with _noting_blame(folder):
        for step in job.run(backward, 10**9, [model, optimizer]):
            _check_gradients(model, reference, step)
            optimizer.step()
            _write(folder / f"{os.getpid()}.step", [step, dist.get_world_size(), time.monotonic()])
            if is_last:
                break
    moments = [it["exp_avg"] for it in optimizer.state.values()]
    values = torch.cat([it.detach().flatten() for it in [*model.parameters(), *moments]])
    dist.destroy_process_group()
    more = excess(me, baseline) if me.device.type == "cpu" else {}
    return job.step, hashlib.sha256(values.cpu().numpy().tobytes()).hexdigest(), more


def _serve(me):
    listener = socket.create_server((host := namespaces.address(0, 4), 0))
    port = listener.getsockname()[1]
    me.state["store"] = dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return host, port


@dataclasses.dataclass
class Chaos:
    """The first worker is never killed, so that it would show a leak."""

    launch: object
    folder: Path
    address: tuple
    device: str
    hosts: list
    timeout: float
    spare_count: int

    def __post_init__(self):
        self.rng = random.Random(SEED)
        self.workers, self.spares, self.host_of = [], collections.deque(), {}
        self.killed, self.stopped, self.step = set(), set(), 0

    def join(self, count=1):
        for _ in range(count):
            while len(self.spares) <= self.spare_count:
                self.spares.append(spare := self.launch(1, backend=None))
                self.host_of[spare] = self.rng.choice(self.hosts)
                spare.start(_prepare, self.device, self.host_of[spare])
            self.workers.append(worker := self.spares.popleft())
            worker.results()
            worker.start(_train, self.address, self.folder, self.timeout)

    def kill(self, victims):
        for victim in victims:
            self.killed.add(victim.pids[0])
            os.kill(victim.pids[0], signal.SIGKILL)
            self.workers.remove(victim)

    def some(self, most):
        return self.rng.sample(self.workers[1:], self.rng.randint(1, most))

    def kill_several(self):
        self.kill(self.some(len(self.workers) - 1))

    def kill_a_host(self):
        host = self.host_of[self.some(1)[0]]
        self.kill([it for it in self.workers[1:] if self.host_of[it] == host])

    def kill_again_while_they_meet(self):
        self.kill(self.some(1))
        time.sleep(self.rng.uniform(0.02, 0.2))
        self.kill(self.some(1))

    def kill_while_one_joins(self):
        self.join()
        time.sleep(self.rng.uniform(0, 0.2))
        self.kill(self.some(2))

    def stop(self, until_left_out=False):
        victim = self.rng.choice(self.workers)
        self.stopped.add(pid := victim.pids[0])
        os.kill(pid, signal.SIGSTOP)
        if until_left_out:
            self.await_step([it for it in self.workers if it is not victim])
        else:
            time.sleep(self.rng.uniform(0, 2.5))
        os.kill(pid, signal.SIGCONT)

    def stop_until_left_out(self):
        self.stop(until_left_out=True)

    def await_step(self, workers):
        """Waits until exactly these have finished a step together."""
        began = time.monotonic()
        paths = [self.folder / f"{worker.pids[0]}.step" for worker in workers]
        while time.monotonic() < began + HANG:
            reports = [json.loads(path.read_text()) for path in paths if path.exists()]
            steps = [step for step, size, at in reports if size == len(workers) and at > began]
            if len(steps) == len(workers) and min(steps) > self.step:
                self.step = max(steps)
                return
            time.sleep(0.02)
        accounts = [worker._account(0, worker._collect([0], 0.1)) for worker in workers]
        pytest.fail(f"no step after {self.step}, with {reports}:\n" + "\n".join(accounts))

    def run(self, kills, faults):
        """`faults` has the weight of each kind. All come once, in order, before any comes twice."""
        counts = collections.Counter()
        for turn in itertools.count():
            if len(self.killed) >= kills:
                break
            self.join(max(self.rng.randint(FEWEST, MOST) - len(self.workers), 0))
            self.await_step(self.workers)
            [fault] = list(faults)[turn:][:1] or self.rng.choices(list(faults), faults.values())
            counts[fault] += 1
            getattr(self, fault)()
            if self.rng.random() < 0.5:
                self.await_step(self.workers)
        self.join(max(FEWEST - len(self.workers), 0))
        self.await_step(self.workers)
        (self.folder / "last").touch()
        ends = [worker.results(timeout=HANG)[0] for worker in self.workers]
        assert ends == [(*ends[0][:2], {})] * len(ends)
        self.check_leaks()
        errors = self.check_blame()
        print(
            f"{len(self.killed)} kills, {len(self.host_of) - len(self.spares)} joins,", dict(counts)
        )
        print(f"{errors} errors with lost ranks; {len(ends)} equal states after {ends[0][0]} steps")

    def check_leaks(self):
        """CUDA keeps threads and descriptors, so the youngest worker is the measure."""
        oldest, youngest = self.workers[0], self.workers[-1]
        [baseline] = youngest.run(holdings)
        more = oldest.run(holdings_by_name)[0] - youngest.run(holdings_by_name)[0]
        # A process keeps this one thread once it has needed it, which a young one may not have.
        baseline["threads"] += "rsccl-marker" in more
        assert oldest.run(excess, baseline) == [{}], more

    def check_blame(self):
        pids = {json.loads(it.read_text()): int(it.stem) for it in self.folder.glob("*.handle")}
        count = 0
        for path in self.folder.glob("*.blame"):
            for blamed, error in map(json.loads, path.read_text().splitlines()):
                # Those that went on without a stopped worker have truly left its group.
                is_left_behind = int(path.stem) in self.stopped and " left (it exited" in error
                assert is_left_behind or {pids[it] for it in blamed} <= self.killed, error
                count += bool(blamed)
        assert count > 0
        return count


def test_on_hosts_that_are_network_namespaces(launch, tmp_path):
    hosts = launch(1 + HOSTS, backend=None)
    namespaces.wire(hosts)
    [address] = hosts.run(_serve, on=[0])
    chaos = Chaos(launch, tmp_path, address, "cpu", hosts.pids[1:], timeout=1.5, spare_count=1)
    chaos.run(int(KILLS or 8), {"stop_until_left_out": 1, "stop": 1, "kill_a_host": 4, **KILL})


@pytest.mark.gpu
@pytest.mark.parametrize("link", ["auto", "nccl"])
def test_on_a_gpu(launch, tmp_path, link):
    store = _launcher.serve_store()
    # The sockets of NCCL's monitor depend on a process's place in its ring, and so look like leaks.
    env = {"NCCL_RAS_ENABLE": "0"}
    if link == "nccl":
        env.update(_launcher.shared_gpu_environment(0), NCCL_HOSTID="{pid}")
    start, address = functools.partial(launch, env=env), (store.host, store.port)
    chaos = Chaos(
        start, tmp_path, address, "cuda:0", [None], timeout=20, spare_count=5 if KILLS else 2
    )
    chaos.run(int(KILLS or 1), {**KILL, "stop": 1})
