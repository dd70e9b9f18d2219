"""A rank whose CUDA stream is stuck is led to the line at which it waits for it."""

import pytest
import torch
import torch.distributed as dist

from faults.common import caught, eventually, expect
from faults.hangs import line, status
from gpu.common import LONG_ENOUGH, started

pytestmark = pytest.mark.gpu

# Over a minute at any clock rate. The test kills the rank long before.
CYCLES = 200 * 10**9


def _stick_before_the_call(me):
    tensor = torch.ones(4, device=me.device)
    if me.rank == 1:
        torch.cuda._sleep(CYCLES)
        tensor[0].item()  # reads the loss
    dist.all_reduce(tensor)
    torch.cuda.synchronize()  # waits for the sum
    dist.all_reduce(tensor)


def _stick_behind_the_call(me):
    """Every rank makes the call, but on rank 1 it is queued behind a kernel that does not end."""
    tensor = torch.ones(4, device=me.device)
    if me.rank == 1:
        torch.cuda._sleep(CYCLES)
    dist.all_reduce(tensor)
    if me.rank == 1:
        torch.cuda.current_stream().synchronize()  # waits for its stream
    torch.cuda.synchronize()  # waits for the device
    dist.all_reduce(tensor)


@pytest.mark.parametrize(
    ("program", "verdict", "stuck", "waiting"),
    [
        (_stick_before_the_call, "waiting for rank 1.", "reads the loss", "waits for the sum"),
        (_stick_behind_the_call, "has called it", "waits for its stream", "waits for the device"),
    ],
)
def test_a_stuck_stream_leads_to_its_line(launch, program, verdict, stuck, waiting):
    ranks = started(launch, timeout=10)
    ranks.start(caught, program)
    stuck, waiting = (f"main thread: {line(mark, __file__)}" for mark in (stuck, waiting))
    eventually(lambda: "rsccl status" in ranks.output(0))
    warning = ranks.output(0)
    assert verdict in warning and f"stack of rank 1:\n    {stuck}" in warning, warning
    text = status(ranks.pids[0]).stdout
    assert stuck in text and waiting in text, text
    expect(ranks.results(on=[0]), "timed out", stuck, within=LONG_ENOUGH)
