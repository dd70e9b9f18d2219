import os
import re
import signal

import pytest
import torch
import torch.distributed as dist

from faults.common import all_reduce, caught, expect, set_timeout
from harness.commands import ROOT, python, torchrun


def _shrink(me, excluded):
    dist.shrink_group(excluded)
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, me.rank)
    return dist.get_rank(), gathered


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_survivors_shrink_the_group_again_and_again(launch, layout, ending):
    ranks, alive = launch(4, env=layout), [0, 1, 2, 3]
    for position in (0, 1):
        os.kill(ranks.pids[victim := alive.pop(position)], ending)
        ranks.run(set_timeout, 1, on=alive)
        expect(ranks.run(caught, all_reduce, on=alive), f"pid {ranks.pids[victim]} on ")
        ranks.run(set_timeout, 60, on=alive)
        assert ranks.run(_shrink, [position], on=alive) == [(n, alive) for n in range(len(alive))]


def _start_over(me, alive):
    dist.destroy_process_group()
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    me.init(store=store, rank=alive.index(me.rank), world_size=len(alive))
    dist.all_reduce(total := torch.tensor(me.rank))
    return total.item()


def test_survivors_build_a_new_default_group_on_the_same_store(launch, layout):
    ranks, alive = launch(4, env=layout), [1, 2, 3]
    os.kill(ranks.pids[0], signal.SIGKILL)
    expect(ranks.run(caught, all_reduce, on=alive), "rank 0, ", "died")
    assert ranks.run(_start_over, alive, on=alive) == [6, 6, 6]


RESTARTING = """
import os, signal, torch, torch.distributed as dist
dist.init_process_group("rsccl")
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
dist.barrier()
if attempt == 0 and dist.get_rank() == 0:
    os.kill(os.getpid(), signal.SIGKILL)
dist.all_reduce(total := torch.ones(1))
print(f"attempt {attempt} summed {total.item()}", flush=True)
"""


def test_torchrun_restarts_a_job_on_the_store_that_it_kept(tmp_path):
    (script := tmp_path / "job.py").write_text(RESTARTING)
    finished = torchrun(2, "--max-restarts=1", script)
    assert re.findall(r"attempt \d summed 2.0", finished.stdout) == ["attempt 1 summed 2.0"] * 2


def test_the_example_finishes_training_without_the_rank_that_died():
    output = python(ROOT / "examples/survive_failure.py", "--victim=0", "--steps=100").stdout
    assert len(re.findall(r"carries on after: .*rank 0, pid \d+ on .*, died", output)) == 2
    steps = re.findall(r"ranks (\d)  loss (\S+)", output)
    assert (steps[0][0], steps[-1][0]) == ("3", "2")
    assert float(steps[-1][1]) < float(steps[0][1]) / 4
    first, second = re.findall(r"finished 100 steps; its weights sum to (\S+)", output)
    assert first == second
