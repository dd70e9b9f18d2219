import os
import signal
import socket
import time

import pytest
import torch
import torch.distributed as dist

from faults.common import (
    all_reduce,
    caught,
    descriptors,
    eventually,
    expect,
    forever,
    new_group,
    set_timeout,
    still_holds,
)
from faults.namespaces import mount_full_dev_shm


@pytest.mark.parametrize("victim", [0, 2])
def test_survivors_name_a_killed_rank(launch, layout, victim):
    ranks = launch(4, env=layout)
    ranks.start(caught, forever, 100_000)
    time.sleep(0.2)
    os.kill(ranks.pids[victim], signal.SIGKILL)
    survivors = [rank for rank in range(4) if rank != victim]
    expect(ranks.results(on=survivors), f"rank {victim}, pid {ranks.pids[victim]} on ", "died")


def _fork_a_child_that_stays(me):
    child = os.fork()
    if child == 0:
        time.sleep(60)
        os._exit(0)
    return child


def test_a_forked_child_does_not_hide_a_death(launch, layout):
    ranks = launch(2, env=layout)
    ranks.run(all_reduce)
    [child] = ranks.run(_fork_a_child_that_stays, on=[1])
    try:
        os.kill(ranks.pids[1], signal.SIGKILL)
        expect(ranks.run(caught, all_reduce, on=[0]), "rank 1, ", "died")
    finally:
        os.kill(child, signal.SIGKILL)


def _hand_over_sockets(me, address):
    sockets = [fd for fd, target in descriptors().items() if "socket:" in target]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as courier:
        courier.connect(address)
        socket.send_fds(courier, [b"sockets"], sockets)


def test_a_death_is_seen_while_the_sockets_are_still_open(launch):
    """A process that holds a GPU closes them late. Here they wait in an unread message."""
    ranks = launch(2)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as keeper:
        keeper.bind("")
        ranks.run(_hand_over_sockets, keeper.getsockname(), on=[1])
        os.kill(ranks.pids[1], signal.SIGKILL)
        expect(ranks.run(caught, all_reduce, on=[0]), "rank 1, ", "died")


def test_a_rank_that_is_doing_nothing_hears_of_a_death_too(launch, traces):
    ranks = launch(2)
    os.kill(ranks.pids[0], signal.SIGKILL)
    eventually(lambda: list(traces.glob(f"*-{ranks.pids[1]}.json")))
    expect(ranks.run(caught, all_reduce, on=[1]), "rank 0, ", "died")


def _end_abruptly(me, killed):
    if killed:
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(0)


@pytest.mark.parametrize("killed", [True, False])
def test_a_kill_is_logged_without_waiting_for_a_call_to_raise(launch, killed):
    """torchrun ends the survivors before they raise. A plain exit may be the job's own end."""
    ranks = launch(2, fresh=True)  # a fork server would reap the rank at once
    ranks.start(_end_abruptly, killed, on=[1])
    warning = f"WARN] group 0: rank 1, pid {ranks.pids[1]} on "
    eventually(lambda: not killed or warning in ranks.output(0))
    expect(ranks.run(caught, all_reduce, on=[0]), "rank 1, ", "died")
    assert ranks.output(0).count(warning) == killed


def test_a_group_without_the_dead_rank_goes_on(launch):
    ranks = launch(3)
    ranks.run(new_group, "pair", [0, 1])
    os.kill(ranks.pids[2], signal.SIGKILL)
    expect(ranks.run(caught, all_reduce, on=[0, 1]), "rank 2, ", "died")
    assert ranks.run(all_reduce, 4, "pair", on=[0, 1]) == [2, 2]


def _init_with_store_on_rank_0(me, port):
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="False", MASTER_PORT=str(port))
    me.init()


def test_the_death_of_the_rank_that_holds_the_store_is_named(launch, layout):
    ranks = launch(3, backend=None, env=layout)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ranks.run(_init_with_store_on_rank_0, port)
    os.kill(ranks.pids[0], signal.SIGKILL)
    expect(ranks.run(caught, all_reduce, on=[1, 2]), "rank 0, ", "died")


def test_groups_outlive_the_store(launch, layout):
    ranks = launch(3, env=layout)
    ranks._store = None
    assert ranks.run(all_reduce) == [3, 3, 3]
    os.kill(ranks.pids[1], signal.SIGKILL)
    expect(ranks.run(caught, all_reduce, on=[0, 2]), "rank 1, ", "died")


def _fail_and_watch_the_tensor(me):
    tensor = torch.ones(4_000_000)
    error = caught(me, lambda me: dist.all_reduce(tensor, async_op=True).wait())
    tensor.fill_(7)
    me.state["tensor"] = tensor
    return error


def test_a_failed_call_never_writes_its_tensor_again(launch, layout):
    ranks = launch(2, env=layout)
    ranks.run(all_reduce)
    ranks.run(set_timeout, 0.5, on=[0])
    os.kill(ranks.pids[1], signal.SIGSTOP)
    ranks.start(caught, all_reduce, 4_000_000, on=[1])
    expect(ranks.run(_fail_and_watch_the_tensor, on=[0]), "timed out")
    os.kill(ranks.pids[1], signal.SIGCONT)
    expect(ranks.results(on=[1]), "timed out")
    assert ranks.run(still_holds, 7, on=[0]) == [True]


def _with_no_room_in_dev_shm(me):
    mount_full_dev_shm()
    me.init()
    return all_reduce(me, 5_000_000), dist.group.WORLD._get_backend(me.device)._describe()


def test_shared_memory_needs_no_room_in_dev_shm(launch):
    for total, description in launch(2, backend=None).run(_with_no_room_in_dev_shm):
        assert total == 2 and "shared memory (" in description


def _files_in_use(me):
    with open("/proc/self/maps") as maps:
        shared = [line.split(maxsplit=5)[-1].strip() for line in maps if " rw-s " in line]
    with open("/proc/net/unix") as table:
        rows = [line.split() for line in table]
    mine = descriptors().values()
    named = [row[7] for row in rows if len(row) == 8 and any(f"[{row[6]}]" in fd for fd in mine)]
    return shared + named


def test_killing_every_rank_leaves_nothing_behind(launch):
    ranks = launch(3)
    ranks.run(all_reduce, 1_000_000)
    names = [name for names in ranks.run(_files_in_use) for name in names]
    assert any("memfd:" in name for name in names)
    ranks.kill()
    assert [name for name in names if os.path.exists(name) and "pymp-" not in name] == []
