"""Times GPU calls in graph replay, where the host's part in them is gone."""

from __future__ import annotations

import functools
import time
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
        torch.cuda.synchronize()
        dist.barrier()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        (once,) = slowest([time.perf_counter() - start])
        self._calls = max(1, min(MOST_CALLS_A_GRAPH, int(seconds / once)))
        self._replays = max(1, min(MOST_REPLAYS, int(seconds / once / self._calls)))
        self._graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also empty the allocator's cache, which takes longer than a turn.
        with torch.cuda.stream(_capture_stream()):
            self._graph.capture_begin()
            for _ in range(self._calls):
                run()
            self._graph.capture_end()

    def turn(self) -> float:
        """Seconds a call on the slowest rank."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        dist.barrier()
        # The untimed replay brings the ranks together.
        self._graph.replay()
        start.record()
        for _ in range(self._replays):
            self._graph.replay()
        end.record()
        end.synchronize()
        return slowest([start.elapsed_time(end) / 1e3 / self._replays / self._calls])[0]
