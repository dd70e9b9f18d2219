import os
import signal
import socket
import threading
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from faults.common import PROMPT, all_reduce, caught, expect, press_ctrl_c, tcp_sockets
from harness import rank as inside


def _init(me, seconds=60):
    me.init(timeout=timedelta(seconds=seconds))


def _load(me):
    from rsccl._extension import native  # noqa: F401


@pytest.fixture
def unjoined(launch):
    def start(size, **how):
        ranks = launch(size, backend=None, **how)
        ranks.run(_load)
        return ranks

    return start


@pytest.mark.parametrize("missing", [0, 2, 3])
def test_a_rank_that_never_joins_is_named_and_a_second_try_works(unjoined, missing):
    ranks = unjoined(4)
    others = [rank for rank in range(4) if rank != missing]
    expect(ranks.run(caught, _init, 1.5, on=others), f"after 1.5s: rank {missing} did not join")
    # Torch numbers groups by attempt, so the latecomer must have its turn too.
    expect(ranks.run(caught, _init, 0.1, on=[missing]), "did not join")
    ranks.run(_init)
    assert ranks.run(all_reduce) == [4] * 4


def _new_group(me):
    dist.new_group([1, 2], timeout=timedelta(seconds=0.5))


def test_a_subgroup_names_the_global_rank_that_never_joins(launch):
    expect(launch(3).run(caught, _new_group, on=[1]), "rank 1 (global rank 2) did not join")


def test_a_rank_that_is_killed_during_set_up_is_named(unjoined):
    ranks = unjoined(3)
    ranks.start(caught, _init, on=[0, 1])
    time.sleep(1.5)
    os.kill(ranks.pids[1], signal.SIGKILL)
    expect(ranks.results(on=[0]), "rank 1 died during set-up")


def test_a_store_that_dies_during_set_up_is_reported(unjoined):
    ranks = unjoined(2)
    ranks.start(caught, _init, on=[1])
    time.sleep(1.5)
    ranks._store = None
    [outcome] = ranks.results(on=[1])
    assert issubclass(outcome.type, dist.DistError) and outcome.seconds < PROMPT, outcome


def _interrupted(me):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.5, press_ctrl_c).start()
    _init(me)


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_set_up(unjoined, rank):
    [outcome] = unjoined(2).run(caught, _interrupted, on=[rank])
    assert outcome.type is KeyboardInterrupt and outcome.seconds < PROMPT, outcome


def test_keys_left_in_the_store_mislead_nobody(unjoined):
    ranks = unjoined(4)
    for late in range(4):
        ranks.start(_init, on=[rank for rank in range(4) if rank != late])
        time.sleep(0.1)
        ranks.start(_init, on=[late])
        ranks.results()
        assert ranks.run(all_reduce) == [4] * 4
        ranks.run(inside.destroy)


def test_an_unknown_interface_is_refused_with_the_valid_ones(unjoined):
    ranks = unjoined(2, env={"RSCCL_SOCKET_IFNAME": "nosuch0"})
    for outcome in ranks.run(caught, _init):
        assert (
            "RSCCL_SOCKET_IFNAME=nosuch0" in outcome.message and "lo (127.0.0.1)" in outcome.message
        )


def _listening_ports(me):
    listens = socket.SOL_SOCKET, socket.SO_ACCEPTCONN
    return [found.getsockname()[1] for found in tcp_sockets() if found.getsockopt(*listens)]


def test_stray_connections_disturb_nothing(launch):
    ranks = launch(2)
    [ports] = ranks.run(_listening_ports, on=[0])
    assert ports
    greetings = [b"", b"GET / HTTP/1.0\r\n\r\n", b"\xff" * 4096, b"rsccl\0\r\n" + bytes(200)]
    strays = [socket.create_connection(("127.0.0.1", port)) for port in ports for _ in greetings]
    for stray, greeting in zip(strays, greetings * len(ports), strict=True):
        stray.sendall(greeting)
    time.sleep(0.3)
    assert ranks.run(all_reduce) == [2, 2]
    for stray in strays:
        stray.close()
    assert ranks.leave() == [0, 0] and ranks.output(0) == ""
