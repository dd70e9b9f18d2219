"""How `rsccl tune` turns times into rules."""

import pytest

from rsccl._tune import rules
from rsccl._tune.trials import Contender

NCCL = Contender("nccl", "nccl")
SIZES = (1, 2, 3)


def results(**by_name):
    """Each name is a link and an algorithm. NCCL takes 100 at each size."""
    times = {Contender(*name.split("_", 1)): it for name, it in by_name.items()}
    return {c: dict(zip(SIZES, it, strict=False)) for c, it in {NCCL: [100] * 3, **times}.items()}


def chosen(case, times):
    return [rule["algorithm"] for rule in rules.rules(case, times, "peer")]


def test_an_algorithm_must_clearly_beat_nccl_and_copy_engines_need_only_come_close():
    times = results(peer_direct=[50, 97, 80], peer_copy_engines=[500, 500, 85], host_direct=[1] * 3)
    assert chosen("all_gather", times) == ["direct", "nccl", "copy_engines"]


def test_where_ranks_do_not_share_their_sizes_one_algorithm_serves_all():
    assert chosen("all_to_all", results(peer_direct=[20, 50, 120])) == ["direct"] * 3
    assert chosen("send_recv", results(peer_direct=[90, 110, 120])) == ["nccl"] * 3
    # It was given up on before the largest size.
    assert chosen("gather", results(peer_direct=[1, 1])) == ["nccl"] * 3


def test_the_link_that_gains_most_is_kept_with_its_gain():
    cases = {
        "all_reduce": results(peer_relay=[50] * 3, host_relay=[200] * 3),
        "broadcast": results(peer_direct=[200] * 3, host_direct=[25, 25, 25]),
    }
    link, by_case = rules.choose(cases, ["peer", "host"])
    assert link == "host"
    assert [rules.gain(it) for it in by_case.values()] == pytest.approx([1, 4])
    assert list(rules.table("", link, by_case)["operations"]) == ["broadcast"]
