"""rsccl.torchft under torchft's real manager and lighthouse."""

import os
import signal
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from rsccl import _launcher

torchft = pytest.importorskip("torchft", reason="needs torchft")

TIMEOUT = timedelta(seconds=30)


def _set_up(me, lighthouse, device):
    from torchft import manager
    from torchft.checkpointing.pg_transport import PGTransport

    from rsccl.torchft import ProcessGroupRsccl

    torch.manual_seed(os.getpid())
    layers = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)).to(device)
    inner, group = torch.optim.Adam(layers.parameters()), ProcessGroupRsccl(TIMEOUT)
    store, serve = _launcher.serve_store(), manager.ManagerServer

    def load(state):
        layers.load_state_dict(state["model"])
        inner.load_state_dict(state["optimizer"])

    # The manager would listen on all interfaces.
    with mock.patch.object(
        manager, "ManagerServer", lambda **it: serve(**it | {"bind": "127.0.0.1:0"})
    ):
        made = torchft.Manager(
            group,
            load,
            lambda: {"model": layers.state_dict(), "optimizer": inner.state_dict()},
            min_replica_size=2,
            use_async_quorum=False,
            timeout=TIMEOUT,
            rank=0,
            world_size=1,
            store_addr=store.host,
            store_port=store.port,
            lighthouse_addr=lighthouse,
            replica_id=f"replica{me.rank}",
            hostname="127.0.0.1",
            checkpoint_transport=PGTransport(group, TIMEOUT, torch.device(device)),
        )
    model = torchft.DistributedDataParallel(made, layers, bucket_cap_mb=0.0001)
    me.state.update(store=store, parts=(made, model, torchft.Optimizer(made, inner), device))


def _train(me, steps, dies_in=None):
    manager, model, optimizer, device = me.state["parts"]
    refused = 0
    while manager.current_step() < steps:
        optimizer.zero_grad()
        loss = model(torch.randn(2, 4, device=device)).square().mean()
        if manager.current_step() == dies_in:
            os.kill(os.getpid(), signal.SIGKILL)
        loss.backward()
        before = manager.current_step()
        optimizer.step()
        refused += manager.current_step() == before
    weights = torch.cat([it.detach().flatten() for it in model.parameters()]).tolist()
    return weights, manager.num_participants(), refused


def test_ddp_outlives_a_replica_and_its_replacement_gets_the_state(launch, device):
    lighthouse = torchft._torchft.LighthouseServer(
        "127.0.0.1:0", min_replicas=3, join_timeout_ms=100, heartbeat_timeout_ms=1000
    )
    address = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"
    try:
        ranks = launch(4, backend=None)
        ranks.run(_set_up, address, device, on=[0, 1, 2])
        ranks.start(_train, 8, dies_in=3, on=[0])
        ranks.start(_train, 8, on=[1, 2])
        assert ranks.exit_code(0, timeout=60) == -signal.SIGKILL
        ranks.run(_set_up, address, device, on=[3])
        ranks.start(_train, 8, on=[3])
        first, second, newcomer = ranks.results(on=[1, 2, 3])
    finally:
        lighthouse.shutdown()
    assert first == second and first[:2] == newcomer[:2]
    assert first[1] == 3 and first[2] >= 1


def _fail_and_configure_again(me, port):
    from rsccl.torchft import ProcessGroupRsccl

    group, tensor = ProcessGroupRsccl(TIMEOUT), torch.ones(1)
    group.configure(f"127.0.0.1:{port}/first", "0", me.rank, 2)
    # An abort would also end a `configure` that a slower rank is still in.
    (store := dist.TCPStore("127.0.0.1", port)).set(f"configured/{me.rank}", "")
    if me.rank == 0:
        store.wait(["configured/1"])
        group.abort()
    assert group.allreduce([tensor], dist.ReduceOp.SUM).wait()
    assert "rank 0 aborted the group" in str(group.errored())
    group.configure(f"127.0.0.1:{port}/second", "0", 1 - me.rank, 2)
    group.allreduce([tensor.fill_(1)], dist.ReduceOp.SUM).get_future().wait()
    found = tensor.item(), group.size(), group.errored()
    group.shutdown()
    return found


def test_errored_reports_a_failure_until_the_next_quorum(ranks):
    store = _launcher.serve_store()
    assert ranks(2).run(_fail_and_configure_again, store.port) == [(2, 2, None)] * 2
