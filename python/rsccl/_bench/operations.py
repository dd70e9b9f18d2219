"""The operations that can be timed: their buffers, their calls and their right answers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

# Inputs repeat with this prime period, so that a misplaced chunk of any round size shows.
PERIOD = 1021
LARGEST_VALUE = 7

# Newer versions of torch reach these through the old names, at the cost of one more Python call.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclasses.dataclass(frozen=True)
class Data:
    """Any rank's input, which every rank can compute. Values are small, so sums are exact."""

    rank: int
    size: int
    count: int
    dtype: torch.dtype
    device: torch.device
    seed: int = 0

    def of(self, *ranks: int) -> torch.Tensor:
        """The sum of the inputs of `ranks`."""
        period = torch.zeros(PERIOD, dtype=torch.int64)
        for rank in ranks:
            generator = torch.Generator().manual_seed(self.seed * self.size + rank)
            period += torch.randint(LARGEST_VALUE + 1, (PERIOD,), generator=generator)
        return period.to(self.device, self.dtype).repeat(self.count // PERIOD + 1)[: self.count]

    def total(self) -> torch.Tensor:
        return self.of(*range(self.size))

    def part(self, whole: torch.Tensor, rank: int) -> torch.Tensor:
        return whole.chunk(self.size)[rank].clone()

    def part_of_each(self, index: Callable[[int], int]) -> torch.Tensor:
        return torch.cat([self.part(self.of(rank), index(rank)) for rank in range(self.size)])

    def blank(self, parts: int = 1) -> torch.Tensor:
        count = self.count // parts
        return torch.full((count,), LARGEST_VALUE + 1, dtype=self.dtype, device=self.device)


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A call that is ready to run, and what `output` holds after its first run."""

    run: Callable[[], Any]
    """Returns something to wait for if the call is asynchronous."""
    output: torch.Tensor | None = None
    expected: torch.Tensor | None = None


def all_reduce(data: Data, **how: Any) -> Prepared:
    tensor = data.of(data.rank)
    return Prepared(partial(dist.all_reduce, tensor, **how), tensor, data.total())


def reduce(data: Data, **how: Any) -> Prepared:
    tensor = data.of(data.rank)
    expected = data.total() if data.rank == 0 else None
    return Prepared(partial(dist.reduce, tensor, 0, **how), tensor, expected)


def broadcast(data: Data, **how: Any) -> Prepared:
    tensor = data.of(data.rank)
    return Prepared(partial(dist.broadcast, tensor, 0, **how), tensor, data.of(0))


def all_gather(data: Data, **how: Any) -> Prepared:
    output, own = data.blank(), data.part(data.of(data.rank), data.rank)
    return Prepared(
        partial(_all_gather, output, own, **how), output, data.part_of_each(lambda r: r)
    )


def reduce_scatter(data: Data, **how: Any) -> Prepared:
    output, expected = data.blank(data.size), data.part(data.total(), data.rank)
    return Prepared(partial(_reduce_scatter, output, data.of(data.rank), **how), output, expected)


def all_to_all(data: Data, **how: Any) -> Prepared:
    output = data.blank()
    run = partial(dist.all_to_all_single, output, data.of(data.rank), **how)
    return Prepared(run, output, data.part_of_each(lambda _: data.rank))


def gather(data: Data, **how: Any) -> Prepared:
    own = data.part(data.of(data.rank), data.rank)
    if data.rank != 0:
        return Prepared(partial(dist.gather, own, None, 0, **how))
    output = data.blank()
    run = partial(dist.gather, own, list(output.chunk(data.size)), 0, **how)
    return Prepared(run, output, data.part_of_each(lambda rank: rank))


def scatter(data: Data, **how: Any) -> Prepared:
    output, whole = data.blank(data.size), data.of(0)
    parts = list(whole.chunk(data.size)) if data.rank == 0 else None
    return Prepared(
        partial(dist.scatter, output, parts, 0, **how), output, data.part(whole, data.rank)
    )


def barrier(data: Data, **how: Any) -> Prepared:
    device_ids = [data.device.index] if data.device.type == "cuda" else None
    return Prepared(partial(dist.barrier, device_ids=device_ids, **how))


def send_recv(data: Data, group: dist.ProcessGroup, async_op: bool) -> Prepared:
    """A message to a neighbour and one back. With an odd number of ranks the last has none."""
    peer = data.rank ^ 1
    if peer == data.size:
        return Prepared(_Finished)
    output = data.blank()
    send = partial(dist.isend if async_op else dist.send, data.of(data.rank), peer, group)
    recv = partial(dist.irecv if async_op else dist.recv, output, peer, group)
    first, second = (send, recv) if data.rank < peer else (recv, send)

    def run() -> Any:
        work: Any = first()
        if async_op:
            work.wait()
        return second()

    return Prepared(run, output, data.of(peer))


def shift(data: Data, group: dist.ProcessGroup, async_op: bool) -> Prepared:
    """One blocking batch, which sends to the next rank and receives from the one before."""
    output, source = data.blank(), (data.rank - 1) % data.size
    send = dist.P2POp(dist.isend, data.of(data.rank), (data.rank + 1) % data.size, group)
    batch = [send, dist.P2POp(dist.irecv, output, source, group)]

    def run() -> None:
        for work in dist.batch_isend_irecv(batch):
            work.wait()

    return Prepared(run, output, data.of(source))


class _Finished:
    def wait(self) -> None:
        pass


@dataclasses.dataclass(frozen=True)
class Operation:
    prepare: Callable[..., Prepared]
    bus_factor: Callable[[int], float]
    """The bytes that cross a rank's link for each byte of the buffer, as nccl-tests counts them."""
    divides: bool = False
    """Whether the buffer is made of one part per rank."""
    trips: int = 1
    """How many messages one run sends, one after the other."""


def _all_but_own(size: int) -> float:
    return (size - 1) / size


OPERATIONS = {
    "all_reduce": Operation(all_reduce, lambda size: 2 * _all_but_own(size)),
    "reduce": Operation(reduce, lambda size: size > 1),
    "broadcast": Operation(broadcast, lambda size: size > 1),
    "all_gather": Operation(all_gather, _all_but_own, divides=True),
    "reduce_scatter": Operation(reduce_scatter, _all_but_own, divides=True),
    "all_to_all": Operation(all_to_all, _all_but_own, divides=True),
    "gather": Operation(gather, _all_but_own, divides=True),
    "scatter": Operation(scatter, _all_but_own, divides=True),
    "barrier": Operation(barrier, lambda size: 0),
    "send_recv": Operation(send_recv, lambda size: 1, trips=2),
}


def is_right(call: Prepared, size: int) -> bool:
    """Whether a call that has run once left the expected output."""
    if call.output is None or call.expected is None:
        return True
    if call.output.is_floating_point():
        epsilon = torch.finfo(call.output.dtype).eps
        if size * LARGEST_VALUE > 2 / epsilon:  # The sum is too large for the type to hold exactly.
            return torch.allclose(call.output, call.expected, rtol=size * epsilon, atol=0)
    return torch.equal(call.output, call.expected)
