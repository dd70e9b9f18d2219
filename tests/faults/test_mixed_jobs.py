"""Set-up that stalls, and jobs in which only some ranks run rsccl."""

import os
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from faults.common import all_reduce, caught, eventually, expect
from faults.namespaces import address, wire
from harness import rank as inside


def _init(me, backend="rsccl", seconds=60):
    me.init(backend, timeout=timedelta(seconds=seconds))


def _replacing(name, ranks):
    return lambda rank: {"RSCCL_REPLACE": name if rank in ranks else ""}


def test_set_up_warns_of_late_ranks_and_then_lets_them_in(launch):
    ranks = launch(4, backend=None)
    ranks.start(_init, "rsccl", 8, on=[0, 3])
    eventually(lambda: "of its 8.0s on rank 0, waiting for ranks 1, 2\n" in ranks.output(0))
    ranks.start(_init, on=[1, 2])
    ranks.results()
    assert ranks.run(all_reduce) == [4] * 4
    assert ranks.output(0).count("set-up has taken") == 1


@pytest.mark.parametrize(("served", "others"), [([0, 1], "ranks 2, 3"), ([1, 3], "ranks 0, 2")])
def test_ranks_that_run_real_gloo_are_named(launch, served, others):
    ranks = launch(4, backend=None, env=_replacing("gloo", served))
    ranks.start(caught, _init, "gloo")
    phrase = f"mixes backends: {others} made this group with torch's own gloo"
    expect(ranks.results(on=served), phrase, "RSCCL_REPLACE")


def _init_gloo_across_hosts(me):
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    store = dist.TCPStore(address(0, 4), 29500, is_master=me.rank == 0, wait_for_workers=False)
    me.init("gloo", store=store, rank=me.rank, world_size=me.size)


def test_a_host_that_the_setting_did_not_reach_is_named(launch):
    ranks = launch(2, backend=None, env=_replacing("gloo", [1]))
    wire(ranks)
    ranks.start(caught, _init_gloo_across_hosts)
    expect(ranks.results(on=[1]), "rank 0 made this group with torch's own gloo")


def test_a_rank_that_asks_for_real_nccl_is_named(launch):
    """Without a GPU that rank fails at once, but it has left its mark by then."""
    if not dist.is_nccl_available():
        pytest.skip("this torch has no nccl")
    ranks = launch(2, backend=None, env=_replacing("nccl", [0]))
    ranks.start(caught, _init, "nccl")
    expect(ranks.results(on=[0]), "rank 1 made this group with torch's own nccl")


def _use_gloo_and_then_rsccl(me):
    """The subgroup that takes the old name is larger, so its last rank finds no key of its own."""
    _init(me, "gloo")
    dist.new_group([0, 1])
    dist.barrier()
    inside.destroy(me)
    time.sleep(3 * (me.rank == 0))
    _init(me)
    time.sleep(3 * (me.rank != 2))
    me.state["all"] = dist.new_group([0, 1, 2])
    return all_reduce(me, group="all")


def test_keys_that_gloo_left_earlier_accuse_no_late_rank(launch):
    assert launch(3, backend=None).run(_use_gloo_and_then_rsccl) == [3, 3, 3]


def _build_gloo_directly(me):
    me.init("gloo")
    for _ in range(2):
        backend = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
    return backend.name()


@pytest.mark.parametrize(("setting", "notices"), [("gloo", 1), ("nccl", 0)])
def test_a_backend_that_is_built_directly_gets_one_notice(launch, setting, notices):
    ranks = launch(1, backend=None, env={"RSCCL_REPLACE": setting})
    assert ranks.run(_build_gloo_directly) == ["gloo"]
    assert ranks.output(0).count("ProcessGroupGloo itself, which rsccl does not serve") == notices
