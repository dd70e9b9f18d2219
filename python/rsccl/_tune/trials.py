"""Stresses and times one algorithm on one link, in a group of its own."""

from __future__ import annotations

import dataclasses
import functools
import random
import statistics
import time
from collections.abc import Callable, Iterator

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
        return Communicator.of(self._group).empty(self._sizes[-1] // 4)

    def _prepare(self, case: str, count: int, seed: int = 0) -> Prepared:
        rank, size = dist.get_rank(), dist.get_world_size()
        data = Data(rank, size, max(1, count // size) * size, torch.float32, self._device, seed)
        if case != PEER_MEMORY:
            return CALLS[case](data, group=self._group, async_op=False)
        tensor = self._room[: data.count].copy_(data.of(rank))
        run = functools.partial(dist.all_reduce, tensor, group=self._group)
        return Prepared(run, tensor, data.total())

    def _require_right(self, case: str, calls: list[Prepared]) -> None:
        if not all(operations.is_right(call, dist.get_world_size()) for call in calls):
            link, algorithm = dataclasses.astuple(self._contender)
            raise RuntimeError(f"{algorithm} over {link} got {case} wrong; nothing was saved")

    def stress(self, case: str) -> None:
        """Calls of many lengths back to back, each with other values, while ranks lag at random."""
        shared, own = random.Random(0), random.Random(dist.get_rank())
        counts = [int((STRESS_BYTES // 4) ** shared.random()) for _ in range(STRESS_CALLS)]
        calls = [self._prepare(case, count, seed) for seed, count in enumerate(counts)]
        dist.barrier()
        for call in calls:
            torch.cuda._sleep(own.choice([0, own.randrange(LONGEST_DELAY_CYCLES)]))
            call.run()
        self._require_right(case, calls)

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
