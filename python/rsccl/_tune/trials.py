"""Stresses and times one algorithm on one link, in a group of its own."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist

from rsccl._bench import operations
from rsccl._bench.operations import Data, Prepared
from rsccl._bench.replay import Replay
from rsccl._communicator import Communicator
from rsccl._extension import native

# A table's lists of rules are for these two, and for each of the other operations.
ORDINARY, PEER_MEMORY = "all_reduce", "all_reduce in peer memory"
CALLS: dict[str, Callable[..., Prepared]] = {
    **{name: it.prepare for name, it in operations.OPERATIONS.items() if name != "barrier"},
    "send_recv": operations.shift,
}

STRESS_CALLS = 32
STRESS_BYTES = 8 << 20
LONGEST_DELAY_CYCLES = 200_000
NORM_WIDTH = 4096
TURNS = 3
TURN_SECONDS = 0.003
# Slower than the default by this much, an algorithm is not tried on larger tensors.
HOPELESS = 20

Times = dict[int, float]
"""Microseconds a call, by the bytes of its larger side."""


@dataclasses.dataclass(frozen=True)
class Contender:
    link: str
    algorithm: str

    def cases(self, has_peer_memory: bool) -> Iterator[str]:
        for name in CALLS:
            own = native.tunable_algorithms(name, self.link == "host")
            if self.algorithm in ("auto", "nccl", *own):
                yield name
                if name == ORDINARY and has_peer_memory and self.link != "host":
                    yield PEER_MEMORY


def _stress_counts() -> list[int]:
    shared = random.Random(0)
    return [int((STRESS_BYTES // 4) ** shared.random()) for _ in range(STRESS_CALLS)]


def _stress_starts() -> list[int]:
    """Where each call's tensor lies in peer memory, and then where the last one ends."""
    rooms = (count + dist.get_world_size() for count in _stress_counts())
    return list(itertools.accumulate(rooms, initial=0))


def _run_with_delays(runs: Sequence[Callable[[], object]]) -> None:
    own = random.Random(dist.get_rank())
    dist.barrier()
    for run in runs:
        torch.cuda._sleep(own.choice([0, own.randrange(LONGEST_DELAY_CYCLES)]))
        run()


class Trial:
    """All ranks make it, and call it, together."""

    def __init__(self, contender: Contender, sizes: list[int]) -> None:
        self._contender, self._sizes = contender, sizes
        options = native.Options(local_transport=contender.link, algorithm=contender.algorithm)
        self._group = dist.new_group(backend="rsccl", pg_options=options)
        self._device = torch.device("cuda", torch.cuda.current_device())

    def close(self) -> None:
        self.__dict__.pop("_room", None)
        # A link lives until the driver has let go of its graphs, and would crowd the next one.
        time.sleep(0.05)
        dist.destroy_process_group(self._group)

    @functools.cached_property
    def _room(self) -> torch.Tensor:
        return Communicator.of(self._group).empty(max(self._sizes[-1] // 4, _stress_starts()[-1]))

    def _prepare(self, case: str, count: int, seed: int = 0, start: int = 0) -> Prepared:
        rank, size = dist.get_rank(), dist.get_world_size()
        data = Data(rank, size, max(1, count // size) * size, torch.float32, self._device, seed)
        if case != PEER_MEMORY:
            return CALLS[case](data, group=self._group, async_op=False)
        tensor = self._room[start:][: data.count].copy_(data.of(rank))
        run = functools.partial(dist.all_reduce, tensor, group=self._group)
        return Prepared(run, tensor, data.total())

    def _require_right(self, case: str, calls: list[Prepared]) -> None:
        if not all(operations.is_right(call, dist.get_world_size()) for call in calls):
            link, algorithm = dataclasses.astuple(self._contender)
            raise RuntimeError(f"{algorithm} over {link} got {case} wrong; nothing was saved")

    def stress(self, case: str) -> None:
        """Calls of many lengths back to back, each with other values, while ranks lag at random."""
        plan = enumerate(zip(_stress_counts(), _stress_starts(), strict=False))
        calls = [self._prepare(case, count, seed, start) for seed, (count, start) in plan]
        _run_with_delays([call.run for call in calls])
        self._require_right(case, calls)

    def stress_fused_norm(self) -> None:
        """The same for the kernel that a table for peer memory turns on. Its sums are exact."""
        comm, runs, outcomes = Communicator.of(self._group), [], []
        weight = torch.ones(NORM_WIDTH, dtype=torch.bfloat16, device=self._device)
        for seed in range(STRESS_CALLS):
            values = torch.Generator(self._device).manual_seed(seed)
            shape = (comm.size, 1 + seed**2 // 32, NORM_WIDTH)
            inputs = torch.randint(-8, 8, shape, generator=values, device=self._device).to(weight)
            x, residual = inputs[comm.rank].clone(), torch.zeros_like(inputs[0])
            runs.append(functools.partial(comm.all_reduce_rms_norm, x, residual, weight, 1e-6))
            outcomes.append(Prepared(runs[-1], residual, inputs.sum(0)))
        _run_with_delays(runs)
        self._require_right("all_reduce_rms_norm", outcomes)

    def time(self, case: str, default: Times | None) -> Times:
        times = {}
        for size in self._sizes:
            call = self._prepare(case, size // 4)
            call.run()
            self._require_right(case, [call])
            replay = Replay(call.run, TURN_SECONDS)
            times[size] = round(1e6 * statistics.median(replay.turn() for _ in range(TURNS)), 2)
            if default is not None and times[size] > HOPELESS * default[size]:
                break
        return times
