"""Times GPU calls in graph replay, where the host's part in them is gone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from rsccl._bench.timing import slowest

MOST_CALLS_A_GRAPH = 50
MOST_REPLAYS = 200

_capture_stream = functools.cache(torch.cuda.Stream)


class Replay:
    """One call, captured many times over. All ranks make it and take its turns together."""

    def __init__(self, run: Callable[[], Any], seconds: float) -> None:
        run()
        # One late rank would make a short call seem long.
        once = min(_each(run, 1) for _ in range(2))
        self._calls = max(1, min(MOST_CALLS_A_GRAPH, int(seconds / once)))
        self._graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also empty the allocator's cache, which takes longer than a turn.
        with torch.cuda.stream(_capture_stream()):
            self._graph.capture_begin()
            for _ in range(self._calls):
                run()
            self._graph.capture_end()
        self._replays = max(1, min(MOST_REPLAYS, int(seconds / _each(self._graph.replay, 1))))

    def turn(self) -> float:
        """Seconds a call on the slowest rank."""
        return _each(self._graph.replay, self._replays) / self._calls


def _each(run: Callable[[], Any], times: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    dist.barrier()
    # The untimed run brings the ranks together.
    run()
    start.record()
    for _ in range(times):
        run()
    end.record()
    end.synchronize()
    return slowest([start.elapsed_time(end) / 1e3 / times])[0]
