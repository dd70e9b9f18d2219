"""rsccl.elastic, beyond what the chaos run does to it."""

import contextlib
import re
import subprocess
import sys
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rsccl
from faults.common import caught, eventually, expect
from harness.commands import ROOT
from rsccl import _launcher
from rsccl._elastic.roster import Roster, _Superseded


def _run(me, port, steps, min_size=1, behind=(0, 0, 0), options=(None,) * 3, count=1, pause=0):
    given = None if options[me.rank] is None else rsccl.Options(**options[me.rank])
    store = dist.TCPStore("127.0.0.1", port)
    job = rsccl.elastic.Job(store, min_size=min_size, timeout=timedelta(seconds=30), options=given)
    job.step, norm = behind[me.rank], nn.BatchNorm1d(1)
    nn.init.constant_(norm.weight, me.rank)

    def backward(_):
        time.sleep(pause)
        dist.all_reduce(torch.ones(count**me.rank))

    done = list(job.run(backward, steps, [norm]))
    return done, norm.weight.item(), dist.get_world_size()


@pytest.fixture
def port():
    store = _launcher.serve_store()
    yield store.port


def test_all_start_from_the_newest_state(ranks, port):
    found = ranks(3, backend=None).run(_run, port, 7, min_size=3, behind=(2, 0, 5))
    assert found == [([5, 6], 2, 3)] * 3


def _train_channels_last(me, port):
    job = rsccl.elastic.Job(dist.TCPStore("127.0.0.1", port), min_size=2)
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(layers.parameters(), lr=0.1, fused=True)
    inputs = torch.randn(2, 3, 5, 5)
    if me.rank == 0:
        layers(inputs).square().sum().backward()
        optimizer.step()
        job.step = 1
    model = nn.parallel.DistributedDataParallel(layers)

    def backward(_):
        optimizer.zero_grad()
        model(inputs).square().sum().backward()

    with pytest.raises(ValueError, match=r"not its `\.module`"):
        next(job.run(backward, 3, [layers, optimizer]))
    for _ in job.run(backward, 3, [nn.Sequential(model), optimizer]):
        optimizer.step()
    return layers.weight.tolist()


def test_the_state_keeps_its_layout_and_must_hold_the_ddp_model(ranks, port):
    first, second = ranks(3, backend=None).run(_train_channels_last, port, on=[0, 1])
    assert first == second


def _make_a_subgroup(me, port):
    store, sums = dist.TCPStore("127.0.0.1", port), []
    job = rsccl.elastic.Job(store, min_size=2, timeout=timedelta(seconds=10))
    if me.rank == 0:
        dist.new_group([0])

    def backward(_):
        dist.all_reduce(total := torch.ones(1), group=dist.new_group([0, 1]))
        sums.append(total.item())

    list(job.run(backward, 1, []))
    return sums


def test_workers_that_have_made_different_numbers_of_groups_can_make_one_together(ranks, port):
    assert ranks(3, backend=None).run(_make_a_subgroup, port, on=[0, 1]) == [[2], [2]]


def _fail_once(me, port):
    job, norm, tries = rsccl.elastic.Job(dist.TCPStore("127.0.0.1", port)), nn.BatchNorm1d(1), []

    def backward(step):
        norm(torch.full([2, 1], 10.0 if tries else torch.nan))
        if not tries:
            rsccl.Communicator.of().abort()
        tries.append(step)

    assert list(job.run(backward, 1, [norm])) == [0]
    return tries, norm.running_mean.item(), norm.num_batches_tracked.item()


def test_a_failed_step_leaves_no_trace_in_the_buffers(ranks, port):
    assert ranks(3, backend=None).run(_fail_once, port, on=[0]) == [([0, 0], 1, 1)]


def _be_left_out(me):
    job = rsccl.elastic.Job(dist.HashStore())

    def leave_out(roster, _generation):
        roster._propose([])
        return _Superseded()

    with mock.patch.object(Roster, "_try", leave_out):
        next(job.run(print, 1, []))


def test_a_newcomer_that_is_always_left_out_gives_up(ranks):
    expect(ranks(3, backend=None).run(caught, _be_left_out, on=[0]), "keep leaving this one out")


def test_a_worker_that_comes_after_the_end_is_told(ranks, port):
    group = ranks(3, backend=None)
    first, second = group.run(_run, port, 2, min_size=2, on=[0, 1])
    assert first == second
    expect(group.run(caught, _run, port, 2, on=[2]), "has finished")


def test_a_fault_of_the_program_is_not_retried_for_ever(ranks, port):
    outcomes = ranks(3, backend=None).run(caught, _run, port, 2, min_size=2, count=2, on=[0, 1])
    expect(outcomes, "disagree")


def test_a_newcomer_with_other_settings_is_refused_and_the_job_goes_on(ranks, port):
    group, options = ranks(3, backend=None), [None, None, {"deterministic": True}]
    group.start(_run, port, 250, min_size=2, pause=0.02, on=[0, 1])
    store = dist.TCPStore("127.0.0.1", port)
    eventually(
        lambda: store.num_keys() >= 3 and b'"number": 2' in store.get("rsccl/elastic/members")
    )
    time.sleep(0.3)
    expect(group.run(caught, _run, port, 250, options=options, on=[2]), "deterministic")
    assert [(len(done), size) for done, _, size in group.results(on=[0, 1])] == [(250, 2)] * 2


def test_the_example_goes_on_with_a_replacement():
    with contextlib.ExitStack() as stack:

        def start(*args):
            command = [sys.executable, ROOT / "examples/elastic_training.py", *args]
            process = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            )
            stack.callback(process.kill)
            return process

        port = start("store", "--port=0").stdout.readline().split()[-1]
        worker = ["worker", f"--port={port}", "--steps=101", "--min-workers=2", "--pause=0.005"]
        first = start(*worker), start(*worker)
        assert "step     0" in first[0].stdout.readline()
        first[0].kill()
        outputs = [it.communicate(timeout=120)[0] for it in (first[1], start(*worker))]
    one, other = (re.search(r"finished 101 steps; .*", output)[0] for output in outputs)
    assert one == other
    losses = re.findall(r"loss (\S+)", outputs[0])
    assert float(losses[-1]) < float(losses[0]) / 4
