"""Ranks in network namespaces of their own."""

import os
import signal

import pytest
import torch.distributed as dist

from faults.common import all_reduce, barrier, caught, expect, set_timeout
from faults.namespaces import address, lose_proc, unplug, wire


def _init(me, master, own_name_for_master=None):
    host = own_name_for_master if me.rank == 0 and own_name_for_master else master
    store = dist.TCPStore(host, 29500, is_master=me.rank == 0, wait_for_workers=False)
    me.init(store=store, rank=me.rank, world_size=me.size)
    return dist.group.WORLD._get_backend(me.device)._describe()


@pytest.fixture
def hosts(launch):
    def start(size, version=4):
        ranks = launch(size, backend=None)
        wire(ranks, version)
        return ranks

    return start


@pytest.mark.parametrize("version", [4, 6])
def test_hosts_whose_names_do_not_resolve_use_the_route_to_the_master(hosts, version):
    ranks = hosts(2, version)
    for rank, description in enumerate(ranks.run(_init, address(0, version))):
        assert "TCP" in description and address(rank, version) in description
    assert ranks.run(all_reduce) == [2, 2]


def test_the_master_may_know_itself_as_localhost(hosts):
    ranks = hosts(3)
    ranks.run(_init, address(0, 4), "localhost")
    assert ranks.run(all_reduce) == [3, 3, 3]


def _init_from_file(me, path):
    del os.environ["MASTER_ADDR"]
    me.init(init_method=f"file://{path}", rank=me.rank, world_size=me.size)


def test_hosts_find_each_other_without_a_master(hosts, tmp_path):
    ranks = hosts(2)
    ranks.run(_init_from_file, tmp_path / "store")
    assert ranks.run(all_reduce) == [2, 2]


def test_each_side_of_a_partition_calls_the_other_unreachable(hosts):
    ranks = hosts(3)
    ranks.run(_init, address(0, 4))
    ranks.run(barrier)
    ranks.run(set_timeout, 1)
    unplug(ranks, 2)
    outcomes = ranks.run(caught, all_reduce)
    expect(outcomes[:2], "waiting for rank 2.", "on host2.invalid, is unreachable", "barrier() #1")
    expect(outcomes[2:], "waiting for ranks 0, 1.", "is unreachable")


def test_a_stopped_rank_on_another_machine_is_told_from_an_unreachable_one(hosts):
    ranks = hosts(2)
    ranks.run(lose_proc, on=[1])
    ranks.run(_init, address(0, 4))
    ranks.run(set_timeout, 1)
    os.kill(ranks.pids[1], signal.SIGSTOP)
    expect(ranks.run(caught, all_reduce, on=[0]), "rank 1, ", "is stopped or frozen")
