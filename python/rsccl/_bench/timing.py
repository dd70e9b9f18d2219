"""The timed loops. All ranks run each of them together."""

from __future__ import annotations

import gc
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

# Far fewer launches than CUDA or NCCL can queue, so that a call never waits for room.
LONGEST_BURST = 64
FEWEST_CALLS = 2
MOST_CALLS = 20_000


def slowest(seconds: list[float]) -> list[float]:
    """The largest of each figure over all ranks."""
    figures = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(figures, dist.ReduceOp.MAX)
    return figures.tolist()


class Timer:
    """Times one call on one backend, in turns of about `seconds`."""

    def __init__(
        self, run: Callable[[], Any], waits: bool, device: torch.device, seconds: float
    ) -> None:
        self._run = run
        self._waits = waits
        self._on_gpu = device.type == "cuda"
        self.calls = FEWEST_CALLS
        # The first estimate is taken cold; the second corrects it.
        for share in (0.2, 1.0):
            (latency,) = slowest([self._latency()])
            self.calls = max(FEWEST_CALLS, min(MOST_CALLS, int(share * seconds / latency)))

    def turn(self) -> tuple[float, float]:
        """Latency and host time a call on the slowest rank, in seconds."""
        gc.disable()
        try:
            latency = self._latency()
            # On the CPU the calling thread is held until the operation has finished.
            host_time = self._host_time() if self._on_gpu else latency
        finally:
            gc.enable()
        latency, host_time = slowest([latency, host_time])
        return latency, host_time

    def _latency(self) -> float:
        self._line_up()
        start = time.perf_counter()
        self._issue(self.calls)
        self._drain()
        return (time.perf_counter() - start) / self.calls

    def _host_time(self) -> float:
        burst = min(self.calls, LONGEST_BURST)
        times = []
        self._line_up()
        for _ in range(self.calls // burst):
            times.append(self._issue(burst) / burst)
            self._drain()
        return statistics.median(times)

    def _line_up(self) -> None:
        # Ranks leave gloo's barrier far apart; the untimed call brings them together.
        dist.barrier()
        self._issue(1)
        self._drain()

    def _issue(self, calls: int) -> float:
        run, turns = self._run, itertools.repeat(None, calls)
        start = time.perf_counter()
        if self._waits:
            for _ in turns:
                run().wait()
        else:
            for _ in turns:
                run()
        return time.perf_counter() - start

    def _drain(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()
