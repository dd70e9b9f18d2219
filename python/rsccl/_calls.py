"""The calls of a Communicator that need more than the shim's one step: those on other libraries'
arrays, and those that choose their stream."""

from __future__ import annotations

import functools
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rsccl import _arrays
from rsccl._extension import native

OPERATION_CODES = native.Backend._operation_codes()
algorithm_code = functools.cache(native.Backend._algorithm_code)
AUTO_CODE = algorithm_code("auto")


class Split(NamedTuple):
    """An array whose rows go to, or come from, the ranks in these numbers."""

    array: Any
    rows: list[int]


def _arrays_of(side: Any) -> list[Any]:
    if isinstance(side, Split):
        return [side.array]
    if isinstance(side, list | tuple):
        return list(side)
    return [] if side is None else [side]


def _as_tensors(side: Any, *, written: bool) -> Any:
    tensors = [_arrays.as_tensor(array, written=written) for array in _arrays_of(side)]
    if isinstance(side, Split):
        return Split(tensors[0], side.rows)
    return tensors if isinstance(side, list | tuple) else next(iter(tensors), None)


class _ArrayWork(dist.Work):
    """Work whose `wait` holds back the current stream of another library than torch."""

    def __init__(self, work: dist.Work, array: Any) -> None:
        super().__init__()
        self._work, self._array = work, array

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        with _arrays.on(_arrays.own_stream(self._array)):
            return self._work.wait(timeout)

    def is_completed(self) -> bool:
        return self._work.is_completed()

    def exception(self) -> Any:
        return self._work.exception()

    def get_future(self) -> Any:
        return self._work.get_future()


def finished_work() -> dist.Work:
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result([])
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore


class Peers(NamedTuple):
    """For a batch, where each of its inputs goes and where each of its outputs comes from."""

    targets: list[int]
    sources: list[int]


class Request(NamedTuple):
    """An operation, less its tensors."""

    name: str
    op: Any
    peer: int | Peers | None
    tag: int
    algo: str

    def run(
        self,
        backend: native.Backend,
        input: Any,
        output: Any,
        async_op: bool,
        aside: bool,
        stream: torch.cuda.Stream | None,
    ) -> dist.Work | None:
        """If `aside`, CUDA tensors leave the current stream: for `stream`, else the engine's."""

        def submit(*, is_async: bool, wants_work: bool = False) -> dist.Work | None:
            if isinstance(self.peer, Peers):
                return backend._send_recv(read, written, *self.peer, self.tag, is_async, wants_work)
            kind, algo = OPERATION_CODES[self.name], algorithm_code(self.algo)
            return backend._run(
                kind, read, written, self.op, self.peer, self.tag, algo, is_async, wants_work
            )

        arrays = _arrays_of(output) + _arrays_of(input)
        streams = {_arrays.own_stream(array) for array in arrays}
        if len(streams) > 1:
            raise ValueError(f"rsccl: {self.name}: the arrays mix libraries or devices on a GPU")
        foreign = next(iter(streams), None)
        with _arrays.on(foreign):
            # In place, a broadcast's root only reads.
            is_written = input is not output or self.name != "broadcast"
            written = _as_tensors(output, written=is_written)
            read = written if input is output else _as_tensors(input, written=False)
            tensors = _arrays_of(written) + _arrays_of(read)
            if not tensors or not tensors[0].is_cuda:
                return submit(is_async=async_op)
            if not aside:
                # Only work can keep another library's memory alive until the GPU is done with it.
                is_borrowed = not all(isinstance(array, torch.Tensor) for array in arrays)
                work = submit(is_async=False, wants_work=async_op or is_borrowed)
            elif stream is None:
                work = submit(is_async=True)
            elif stream.device == tensors[0].device:
                stream.wait_stream(torch.cuda.current_stream(stream.device))
                with _arrays.on(stream):
                    work = submit(is_async=False, wants_work=True)
            else:
                raise ValueError(
                    f"rsccl: the communicator's stream is on {stream.device}, "
                    f"but the tensors are on {tensors[0].device}"
                )
            if work is not None and not async_op:
                work.wait()
                return None
        return work if work is None or foreign is None else _ArrayWork(work, arrays[0])
