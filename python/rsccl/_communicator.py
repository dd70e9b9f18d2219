"""rsccl.Communicator: the engine's calls without torch.distributed in between."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any, NoReturn, TypeAlias, cast

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from rsccl import _arrays, _attachments, _backend, _calls, _compat, _norm, _reforming, _unique_id
from rsccl._calls import AUTO_CODE, OPERATION_CODES, algorithm_code
from rsccl._extension import native
from rsccl._replace import is_ours

Array: TypeAlias = Any
"""A tensor, or an array of another library that has ``__dlpack__``."""
Reduction: TypeAlias = "dist.ReduceOp | dist.ReduceOp.RedOpType"

SUM = dist.ReduceOp.SUM
_TIMEOUT = dist.constants.default_pg_timeout
_ID_BYTES = 128
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter, type(None)})

# Torch's allocator records an event on a stream whenever a tensor that was used there is freed.
_foreign_streams: dict[int, object] = {}


class _Closed:
    """Takes the backend's place, so that no call has to ask whether there is one."""

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError("rsccl: the communicator is closed")


class Communicator:
    """Ranks that communicate, with or without a process group. Ranks are the communicator's own.

    A call returns ``None`` when it is over (for CUDA tensors: ordered on the current stream), or
    with ``async_op=True`` a ``Work`` to wait for. CUDA calls run on the current stream if they
    block and on :attr:`stream` if not; ``use_comm_stream`` chooses otherwise.

    >>> comm = Communicator.from_store(dist.HashStore(), rank=0, size=1)
    >>> total = torch.empty(2)
    >>> comm.all_reduce(torch.ones(2), out=total)
    >>> total
    tensor([1., 1.])
    >>> comm.close()
    """

    def __init__(self, backend: native.Backend, store: dist.Store, ranks: Sequence[int]) -> None:
        """Not for callers; use :meth:`of` or one of the ``from_`` methods."""
        self.rank: int
        self.size: int
        self.global_ranks: tuple[int, ...]
        self._backend = backend
        self._store: dist.Store | None = store
        self._is_borrowed = False
        self._stream: torch.cuda.Stream | None = None
        self._number = _norm.enrol(self)
        self._take_place(ranks)
        _reforming.followers.add(self)

    def _take_place(self, global_ranks: Sequence[int]) -> None:
        self.rank, self.size = self._backend.rank(), self._backend.size()
        self.global_ranks = tuple(global_ranks)
        self._subgroup_names = native.SubgroupNames()

    @classmethod
    def of(
        cls, group: dist.ProcessGroup | None = None, *, options: native.Options | None = None
    ) -> Communicator:
        """The communicator behind an rsccl group, by default the world.

        For a group of another backend, the first call makes one with `options`, so all the group's
        ranks make that call together. It is closed when the group is destroyed.
        """
        group = _attachments.resolve(group)
        attached = _attachments.of(group)
        known: Communicator | None = attached.get(cls)
        is_open = known is not None and not known.closed
        ours = next(filter(is_ours, _compat._backends(group)), None)
        if options is not None and (is_open or ours is not None):
            raise ValueError("rsccl: the group has a communicator already, with its own options")
        if known is not None and is_open:
            return known
        store = dist.PrefixStore("communicator", c10d._get_process_group_store(group))
        ranks = dist.get_process_group_ranks(group)
        if ours is None:
            name = f"communicator of {group.group_name}"
            made = cls._join(store, name, group.rank(), ranks, _timeout_of(group), options)
        else:
            made = cls(ours, store, ranks)
            made._is_borrowed = True
        if known is not None:
            made._subgroup_names = known._subgroup_names
        attached[cls] = made
        return made

    @classmethod
    def from_store(
        cls,
        store: dist.Store,
        rank: int,
        size: int,
        *,
        timeout: timedelta = _TIMEOUT,
        options: native.Options | None = None,
    ) -> Communicator:
        """Meets the other ranks in `store`. Give each communicator a ``PrefixStore`` of its own."""
        _check_rank(rank, size)
        return cls._join(store, "communicator", rank, range(size), timeout, options)

    @classmethod
    def from_address(
        cls,
        host: str,
        port: int,
        rank: int,
        size: int,
        *,
        timeout: timedelta = _TIMEOUT,
        options: native.Options | None = None,
    ) -> Communicator:
        """Meets the other ranks at a store that rank 0, on `host`, serves until it closes."""
        _check_rank(rank, size)
        store = dist.TCPStore(host, port, size, rank == 0, timeout, wait_for_workers=False)
        return cls.from_store(store, rank, size, timeout=timeout, options=options)

    @staticmethod
    def unique_id(host: str | None = None) -> bytes:
        """A new id for :meth:`from_unique_id`, good while this process lives.

        The ranks will dial `host`: by default, the address that rsccl's groups use.
        """
        return _unique_id.make(host)

    @classmethod
    def from_unique_id(
        cls,
        id: bytes,
        rank: int,
        size: int,
        *,
        timeout: timedelta = _TIMEOUT,
        options: native.Options | None = None,
    ) -> Communicator:
        """Meets the other ranks that were given `id`."""
        _check_rank(rank, size)
        store = _unique_id.open_store(id, timeout)
        return cls.from_store(store, rank, size, timeout=timeout, options=options)

    @classmethod
    def _join(
        cls,
        store: dist.Store,
        name: str,
        rank: int,
        ranks: Sequence[int],
        timeout: timedelta,
        options: native.Options | None,
    ) -> Communicator:
        group = c10d._DistributedBackendOptions()
        group.store, group.group_id, group.timeout = store, cast(Any, name), timeout
        group.group_rank, group.group_size = rank, len(ranks)
        group.global_ranks_in_group = list(ranks)
        return cls(_backend.create(group, options), store, ranks)

    def subgroup(
        self, ranks: Sequence[int], *, options: native.Options | None = None
    ) -> Communicator | None:
        """A new communicator of `ranks`, in that order. Other ranks need not call, and get None."""
        inherited: Any = self._backend.options
        members = tuple(ranks)
        global_ranks = [self.global_rank(rank) for rank in members]
        if len(set(members)) < len(members):
            raise ValueError(f"rsccl: a rank appears twice in {list(members)}")
        if self.rank not in members:
            return None
        name = self._subgroup_names.next(members)
        store = dist.PrefixStore(name, cast(dist.Store, self._store))
        rank = members.index(self.rank)
        return self._join(store, name, rank, global_ranks, self._timeout, options or inherited)

    def split(
        self, rank_lists: Sequence[Sequence[int]], *, options: native.Options | None = None
    ) -> Communicator | None:
        """The :meth:`subgroup` of the list that holds this rank. No rank may be in two lists."""
        counts = Counter(self.global_rank(rank) for ranks in rank_lists for rank in ranks)
        if any(count > 1 for count in counts.values()):
            raise ValueError(f"rsccl: a rank appears twice in {rank_lists}")
        own = next((ranks for ranks in rank_lists if self.rank in ranks), ())
        return self.subgroup(own, options=options)

    def global_rank(self, rank: int) -> int:
        """What `rank` of this communicator is in the whole job."""
        _check_rank(rank, self.size)
        return self.global_ranks[rank]

    def group_rank(self, global_rank: int) -> int:
        """What a rank of the whole job is in this communicator."""
        if global_rank not in self.global_ranks:
            raise ValueError(f"rsccl: global rank {global_rank} is not in the communicator")
        return self.global_ranks.index(global_rank)

    @property
    def stream(self) -> torch.cuda.Stream:
        """The communication stream. Set it to a torch or CuPy stream, or to None for rsccl's own.

        Sends and receives run on rsccl's own streams, whatever this is set to.
        """
        device = self._device()
        return self._stream or _arrays.as_stream(self._backend._stream(device), device)

    @stream.setter
    def stream(self, stream: Any) -> None:
        self._stream = None if stream is None else _arrays.as_stream(stream, self._device())
        if isinstance(self._stream, torch.cuda.ExternalStream):
            _foreign_streams.setdefault(self._stream.cuda_stream, stream)

    def empty(self, *shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        """A CUDA tensor that the other ranks can reach, so that all-reduce need not stage it.

        All ranks call this together with the same size, and later pass the same parts of it.
        """
        like = torch.empty(*cast(Any, shape), dtype=dtype, device="meta")
        memory = self._backend._allocate_peer_memory(self._device(), like.nbytes)
        return memory.view(like.dtype).view(like.shape)

    def _device(self) -> int:
        used = self._backend._gpu()
        return used if used >= 0 else torch.cuda.current_device()

    @property
    def _timeout(self) -> timedelta:
        return self._backend.options._timeout

    @property
    def closed(self) -> bool:
        return self._store is None

    def close(self) -> None:
        """Leaves the communicator. An rsccl group that it belongs to stays usable."""
        if self.closed:
            return
        backend, self._backend, self._store = self._backend, cast(Any, _Closed()), None
        if not self._is_borrowed:
            backend.shutdown()

    def abort(self) -> None:
        """Fails the communicator on every rank, without waiting for pending work.

        Any thread may call it. The communicator can still be re-formed.
        """
        self._backend.abort()

    def handle(self) -> str:
        """What other ranks need in order to :meth:`reform` with this one. Keep it as a secret.

        From now on a failure aborts stuck GPU work and does not end the process, so call
        :meth:`barrier` before relying on results.
        """
        return self._backend._handle()

    def reform(
        self, uuid: int, handles: Iterable[str], *, timeout: timedelta | None = None
    ) -> None:
        """Gives the communicator, and its group, other members. It may have failed.

        All the new members pass the same `handles`, in the order of their ranks or as a set, and
        the same new `uuid`. An error changes nothing; its ``lost_ranks`` are places in `handles`.
        """
        _reforming.reform(self._backend, uuid, handles, timeout)

    def suspend(self) -> None:
        """Frees the GPU and pinned memory of the links, until :meth:`resume`. All ranks call it."""
        self._backend.suspend()

    def resume(self) -> None:
        """Takes the memory again, where it was, so that graphs stay valid. All ranks call it."""
        self._backend.resume()

    def memory_stats(self) -> dict[str, int]:
        """How many bytes the communicator holds on this rank, by kind."""
        return self._backend.memory_stats()

    def __enter__(self) -> Communicator:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<rsccl.Communicator, rank {self.rank} of {self.size}{', closed' * self.closed}>"

    def _share_id(self, make: Callable[[], bytes]) -> bytes:
        """The id, for NCCL or NVSHMEM, that rank 0 makes. Returns once all ranks have it."""
        id = torch.zeros(_ID_BYTES, dtype=torch.uint8, device="cpu")
        try:
            if self.rank == 0:
                id.copy_(torch.frombuffer(bytearray(make()), dtype=torch.uint8))
        finally:
            self.all_reduce(id)
        if not id.any():
            raise dist.DistBackendError("rsccl: rank 0 could not make an id; its error says why")
        return bytes(id.tolist())

    def _run(
        self,
        name: str,
        input: Any,
        output: Any,
        async_op: bool,
        use_comm_stream: bool | None,
        op: Reduction = SUM,
        peer: int | None = None,
        tag: int = 0,
        algo: str = "auto",
    ) -> dist.Work | None:
        is_plain = type(input) in _PLAIN and type(output) in _PLAIN
        if is_plain and use_comm_stream is None and not (async_op and self._stream is not None):
            kind, reduce = OPERATION_CODES[name], ... if op is SUM else op
            code = AUTO_CODE if algo == "auto" else algorithm_code(algo)
            work = self._backend._run(kind, input, output, reduce, peer, tag, code, async_op, False)
        else:
            aside = async_op if use_comm_stream is None else use_comm_stream
            stream = None if name in ("send", "recv") else self._stream
            request = _calls.Request(name, op, peer, tag, algo)
            work = request.run(self._backend, input, output, async_op, aside, stream)
        # Some blocking calls have work too, such as CUDA sends and those of a timed group.
        return work if async_op else None

    def all_reduce(
        self,
        tensor: Array,
        op: Reduction = SUM,
        *,
        out: Array | None = None,
        algo: str = "auto",
        async_op: bool = False,
        use_comm_stream: bool | None = None,
    ) -> dist.Work | None:
        """Gives every rank the reduction of all ranks' `tensor`, in `out` or else in place."""
        out = tensor if out is None else out
        return self._run("all_reduce", tensor, out, async_op, use_comm_stream, op, None, 0, algo)

    def all_reduce_rms_norm(
        self, x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
    ) -> None:
        """``residual += sum(x)``, then ``x = rms_norm(residual) * weight`` along the last axis."""
        _norm.run(self, x, residual, weight, eps)

    def reduce(
        self,
        tensor: Array,
        root: int,
        op: Reduction = SUM,
        *,
        out: Array | None = None,
        async_op: bool = False,
        use_comm_stream: bool | None = None,
    ) -> dist.Work | None:
        """Gives `root` the reduction, in `out` or else in place. Other ranks write nothing."""
        out = None if root != self.rank else tensor if out is None else out
        return self._run("reduce", tensor, out, async_op, use_comm_stream, op, root)

    def broadcast(
        self,
        tensor: Array,
        root: int,
        *,
        out: Array | None = None,
        async_op: bool = False,
        use_comm_stream: bool | None = None,
    ) -> dist.Work | None:
        """Gives every rank the `tensor` of `root`, in `out` or else in place."""
        input, out = tensor if root == self.rank else None, tensor if out is None else out
        return self._run("broadcast", input, out, async_op, use_comm_stream, peer=root)

    def all_gather(
        self,
        output: Array | Sequence[Array],
        input: Array,
        *,
        async_op: bool = False,
        use_comm_stream: bool | None = None,
    ) -> dist.Work | None:
        """Gives every rank all ranks' `input`: end to end, or in a list with a tensor for each."""
        return self._run("all_gather", input, output, async_op, use_comm_stream)

    def gather(
        self,
        output: Array | Sequence[Array] | None,
        input: Array,
        root: int,
        *,
        async_op: bool = False,
        use_comm_stream: bool | None = None,
    ) -> dist.Work | None:
        """:meth:`all_gather` for `root` alone. The other ranks' `output` is ignored."""
        output = output if root == self.rank else None
        return self._run("gather", input, output, async_op, use_comm_stream, peer=root)

    def scatter(
        self,
        output: Array,
        input: Array | Sequence[Array] | None,
        root: int,
        *,
        async_op: bool = False,
        use_comm_stream: bool | None = None,
    ) -> dist.Work | None:
        """Gives each rank its part of the `input` of `root`. The other ranks' is ignored."""
        input = input if root == self.rank else None
        return self._run("scatter", input, output, async_op, use_comm_stream, peer=root)

    def reduce_scatter(
        self,
        output: Array,
        input: Array | Sequence[Array],
        op: Reduction = SUM,
        *,
        algo: str = "auto",
        async_op: bool = False,
        use_comm_stream: bool | None = None,
    ) -> dist.Work | None:
        """Gives each rank its part of the reduction of all ranks' `input`."""
        return self._run("reduce_scatter", input, output, async_op, use_comm_stream, op, algo=algo)

    def all_to_all(
        self,
        output: Array | Sequence[Array],
        input: Array | Sequence[Array],
        output_splits: Sequence[int] | None = None,
        input_splits: Sequence[int] | None = None,
        *,
        async_op: bool = False,
        use_comm_stream: bool | None = None,
    ) -> dist.Work | None:
        """Gives each rank its part of every rank's `input`. Splits count rows; by default even."""
        if output_splits is not None:
            output = _calls.Split(output, list(output_splits))
        if input_splits is not None:
            input = _calls.Split(input, list(input_splits))
        return self._run("all_to_all", input, output, async_op, use_comm_stream)

    def barrier(self, *, async_op: bool = False) -> dist.Work | None:
        """Waits for all ranks, and for the GPU work that they have given the communicator."""
        return self._run("barrier", None, None, async_op, None)

    def send(
        self,
        tensor: Array,
        dst: int,
        *,
        tag: int = 0,
        async_op: bool = False,
        use_comm_stream: bool | None = None,
    ) -> dist.Work | None:
        return self._run("send", tensor, None, async_op, use_comm_stream, peer=dst, tag=tag)

    def recv(
        self,
        tensor: Array,
        src: int,
        *,
        tag: int = 0,
        async_op: bool = False,
        use_comm_stream: bool | None = None,
    ) -> dist.Work | None:
        return self._run("recv", None, tensor, async_op, use_comm_stream, peer=src, tag=tag)

    def send_recv(
        self,
        sends: Iterable[tuple[Array, int]] = (),
        recvs: Iterable[tuple[Array, int]] = (),
        *,
        tag: int = 0,
        async_op: bool = False,
        use_comm_stream: bool | None = None,
    ) -> dist.Work | None:
        """Sends each ``(tensor, dst)`` and receives each ``(tensor, src)``, all at the same time.

        Those with one peer match in the order given. A tensor may be both sent and received into.
        """
        (inputs, targets), (outputs, sources) = _unzip(sends), _unzip(recvs)
        peers = _calls.Peers(targets, sources)
        if use_comm_stream is None and _PLAIN.issuperset(map(type, inputs + outputs)):
            work = self._backend._send_recv(inputs, outputs, *peers, tag, async_op, False)
        else:
            aside = async_op if use_comm_stream is None else use_comm_stream
            request = _calls.Request("send_recv", SUM, peers, tag, "auto")
            work = request.run(self._backend, inputs, outputs, async_op, aside, None)
        return work if async_op else None

    def transfer(
        self,
        tensor: Array,
        src: int,
        dst: int,
        *,
        async_op: bool = False,
        use_comm_stream: bool | None = None,
    ) -> dist.Work | None:
        """Copies the `tensor` of `src` into that of `dst`. On other ranks it does nothing."""
        for rank in (src, dst):
            _check_rank(rank, self._backend.size())
        if src == dst or self.rank not in (src, dst):
            return _calls.finished_work() if async_op else None
        move, peer = (self.send, dst) if self.rank == src else (self.recv, src)
        return move(tensor, peer, async_op=async_op, use_comm_stream=use_comm_stream)


def _unzip(transfers: Iterable[tuple[Array, int]]) -> tuple[list[Array], list[int]]:
    arrays, ranks = [], []
    for transfer in transfers:
        # A bare tensor of two elements would unpack too.
        if not isinstance(transfer, tuple | list) or len(transfer) != 2:
            raise TypeError(f"rsccl: send_recv takes (tensor, rank) pairs, not {type(transfer)}")
        arrays.append(transfer[0])
        ranks.append(transfer[1])
    return arrays, ranks


def _check_rank(rank: int, size: int) -> None:
    if not 0 <= rank < size:
        raise ValueError(f"rsccl: a communicator of {size} has no rank {rank}")


def _timeout_of(group: dist.ProcessGroup) -> timedelta:
    options = (getattr(backend, "options", None) for backend in _compat._backends(group))
    return max((each._timeout for each in options if each is not None), default=_TIMEOUT)
