"""What ranks must agree on to form a group, and what they ask of the store."""

import os
import socket
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import rsccl
from faults.common import LAYOUTS, all_reduce, caught, expect, tcp_sockets


def _sum_among(me, lists, late=()):
    time.sleep(0.3 * (me.rank in late))
    group = dist.new_group(lists[me.rank], timeout=timedelta(seconds=8))
    tensor = torch.tensor([10.0**me.rank])
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def test_groups_that_share_a_name_and_no_member_get_their_own_sums(launch):
    ranks, lists = launch(4), [[0, 1], [0, 1], [2, 3], [2, 3]]
    for late in [(1, 2), (1, 3), (0, 2)]:
        assert ranks.run(_sum_among, lists, late) == [11, 11, 1100, 1100]


def test_ranks_that_list_different_members_are_shown_both_lists(launch):
    ranks, lists = launch(4), [None, [1, 2], [1, 2, 3], None]
    for late in [(1,), (2,)]:
        outcomes = ranks.run(caught, _sum_among, lists, late, on=[1, 2])
        expect(outcomes, "global rank 1 lists [1, 2], but global rank 2 lists [1-3]", within=5)


def _new_group(me, odd):
    options = rsccl.Options(**odd if me.rank == 1 else {})
    time.sleep(0.2 * (me.rank == 3))
    dist.new_group(backend="rsccl", pg_options=options)


def test_every_rank_is_shown_a_setting_that_differs(launch):
    ranks = launch(4)
    for odd, sides in [
        ({"nccl_config": {"max_ctas": 4}}, "max_ctas unset, but rank 1 has max_ctas=4"),
        ({"deterministic": True}, "deterministic=false, but rank 1 has deterministic=true"),
        ({"algorithm": "two_shot"}, "algorithm=auto, but rank 1 has algorithm=two_shot"),
        ({"compression": "off"}, "compression=auto, but rank 1 has compression=off"),
    ]:
        expect(ranks.run(caught, _new_group, odd), f"rank 0 has {sides}")
    assert ranks.run(caught, _new_group, {"shared_memory_bytes": 0}) == [None] * 4


class _BareStore(dist.Store):
    """All that gloo needs of a store."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.requests = inner, 0

    def _ask(self, method, *args):
        self.requests += 1
        return getattr(self.inner, method)(*args)

    def set(self, key, value):
        self._ask("set", key, value)

    def get(self, key):
        return self._ask("get", key)

    def add(self, key, value):
        return self._ask("add", key, value)

    def wait(self, keys, timeout=None):
        self._ask("wait", keys)


class _CheckingStore(_BareStore):
    def check(self, keys):
        return self._ask("check", keys)


def _sums_through(store, delays):
    """Ranks as threads, each `delays` late."""
    sums = [None] * len(delays)

    def run(rank):
        time.sleep(delays[rank])
        limit = timedelta(seconds=20)
        with rsccl.Communicator.from_store(store, rank, len(delays), timeout=limit) as comm:
            tensor = torch.tensor([rank + 1.0])
            comm.all_reduce(tensor)
            sums[rank] = tensor.item()

    threads = [threading.Thread(target=run, args=[rank]) for rank in range(len(delays))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return sums


def _use_a_bare_store(me):
    store = _BareStore(dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"])))
    sums = []
    # The longer wait includes the look for ranks that run another backend.
    for delays in ([2.3, 0], [0, 0.1]):
        time.sleep(delays[me.rank])
        dist.init_process_group("rsccl", store=store, rank=me.rank, world_size=me.size)
        sums.append(all_reduce(me))
        dist.destroy_process_group()
    return sums


def _requests_while_rank_0_is_late(me):
    store = _CheckingStore(dist.HashStore())
    assert _sums_through(store, [0.7, 0]) == [3, 3]
    return store.requests


def _keys_left(me, kind, path):
    store = {
        "hash": dist.HashStore,
        "file": lambda: dist.FileStore(path),
        "tcp": lambda: dist.TCPStore("127.0.0.1", 0, is_master=True),
    }[kind]()
    before = store.num_keys()
    assert _sums_through(store, [0.05, 0, 0, 0.05, 0]) == [15] * 5
    return store.num_keys() - before


@pytest.fixture
def process(ranks):
    return ranks(1, "cpu", None)


def test_a_store_needs_only_set_get_add_and_wait(launch):
    assert launch(2, backend=None).run(_use_a_bare_store) == [[2, 2]] * 2


def test_a_rank_that_waits_does_not_poll_the_store(process):
    [requests] = process.run(_requests_while_rank_0_is_late)
    assert requests <= 16


@pytest.mark.parametrize("kind", ["hash", "file", "tcp"])
def test_no_key_is_left_in_the_store(process, kind, tmp_path):
    assert process.run(_keys_left, kind, str(tmp_path / "store")) == [0]


def _addresses_listened_on(me):
    del os.environ["GLOO_SOCKET_IFNAME"]
    os.environ["NCCL_SOCKET_IFNAME"] = "=lo"
    me.init()
    listens = socket.SOL_SOCKET, socket.SO_ACCEPTCONN
    return {found.getsockname()[0] for found in tcp_sockets() if found.getsockopt(*listens)}


def test_nccls_interface_is_the_only_one_listened_on(launch):
    assert launch(2, backend=None).run(_addresses_listened_on) == [{"127.0.0.1"}] * 2


def _seconds_to_first_probe(me):
    """For each connection but the store's, or 0 if it is never probed."""
    return {
        found.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        * found.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE)
        for found in tcp_sockets()
        if not found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        and found.getpeername()[1] != int(os.environ["MASTER_PORT"])
    }


def test_idle_connections_are_kept_alive(launch):
    ranks = launch(2, env=LAYOUTS["tcp"])
    ranks.run(all_reduce)
    assert ranks.run(_seconds_to_first_probe) == [{60}] * 2
