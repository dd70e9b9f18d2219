"""A process group for torchft's ``Manager``. It needs ``pip install rsccl[torchft]``."""

import contextlib
import hashlib
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper, create_store_client

from rsccl import _reforming
from rsccl._communicator import Communicator
from rsccl._extension import native

__all__ = ["ProcessGroupRsccl"]


class ProcessGroupRsccl(ProcessGroupWrapper):  # type: ignore[misc]
    """Serves CPU and CUDA tensors, and is re-formed in place at each quorum.

    An all-reduce reports the group's failure only through :meth:`errored`, which the manager asks
    before it commits a step. Torchft's DDP could not go on if the call raised.
    """

    def __init__(
        self, timeout: timedelta = timedelta(seconds=60), options: native.Options | None = None
    ) -> None:
        super().__init__(timeout)
        self._options = options
        self._backend: native.Backend | None = None
        self._client: tuple[str, dist.Store] | None = None

    def configure(
        self,
        store_addr: str,
        replica_id: str,
        rank: int,
        world_size: int,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Meets the quorum's other replicas at `store_addr`, which no earlier quorum has used."""
        if not 0 <= rank < world_size:
            raise ValueError(f"rsccl: a quorum of {world_size} has no rank {rank}")
        keys = [f"{store_addr}/rsccl/handle/{other}" for other in range(world_size)]
        uuid = int.from_bytes(hashlib.sha256(store_addr.encode()).digest()[:7], "little")
        try:
            store, backend = self._publish(store_addr.partition("/")[0], keys[rank])
            handles = [handle.decode() for handle in store.multi_get(keys)]
            _reforming.reform(backend, uuid, handles, self._timeout)
        except BaseException:
            # The last quorum's group must not serve this one.
            self._client = None
            self.abort()
            raise
        backend._lend_place(self.parent)

    def _publish(self, address: str, key: str) -> tuple[dist.Store, native.Backend]:
        """Connecting to the store would take longer than all the rest, so the client is kept."""
        if self._client is not None and self._client[0] == address and self._backend is not None:
            # Another server may have taken the address since.
            with contextlib.suppress(dist.DistNetworkError):
                self._client[1].set(key, self._backend._handle())
                return self._client[1], self._backend
        store = create_store_client(address, self._timeout)
        backend = self._backend or self._make_group(store)
        store.set(key, backend._handle())
        self._client = address, store
        return store, backend

    def _make_group(self, store: dist.Store) -> native.Backend:
        alone = Communicator._join(store, "torchft", 0, [0], self._timeout, self._options)
        group, kind = dist.ProcessGroup(store, 0, 1), dist.ProcessGroup.BackendType.CUSTOM
        group._set_default_backend(kind)
        for device in ("cpu", "cuda"):
            group._register_backend(torch.device(device), kind, alone._backend)
        self._pg, self._backend = cast(Any, group), alone._backend
        return alone._backend

    def allreduce(self, tensors: list[torch.Tensor], opts: object) -> dist.Work:
        try:
            return _Quiet(super().allreduce(tensors, opts), tensors)
        except dist.DistBackendError:
            if self._failure() is None:
                raise
            return _Quiet(None, tensors)

    def errored(self) -> Exception | None:
        """The group's failure, once the current CUDA stream has run what it holds."""
        if self._backend is not None and (gpu := self._backend._gpu()) >= 0:
            torch.cuda.current_stream(gpu).synchronize()
        return self._failure()

    def _failure(self) -> Exception | None:
        return None if self._backend is None else _reforming.failure_of(self._backend)

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        self._client = None
        if self._backend is not None:
            cast(Any, self._backend)._set_default_timeout(timeout)

    def abort(self, errored: bool = True) -> None:
        if self._backend is not None:
            self._backend.abort()

    def shutdown(self) -> None:
        if self._backend is not None:
            self._backend.shutdown()
        self._pg = self._backend = self._client = None

    def getBackendName(self) -> str:
        return "torchft-rsccl"


class _Quiet(dist.Work):
    """An all-reduce that ends well even if its group has failed."""

    def __init__(self, work: dist.Work | None, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._work, self._tensors = work, tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            return self._work is None or self._work.wait(cast(Any, timeout))
        except dist.DistBackendError:
            # Running out of `timeout` on the CPU fails nothing, and leaves the call running.
            if self._work is not None and self._work.exception() is None:
                raise
            return True

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._work is None or self._work.is_completed()

    def get_future(self) -> torch.futures.Future[Any]:
        if self._work is not None:
            tensors = self._tensors
            return self._work.get_future().then(lambda _: tensors)
        devices = [tensor.device for tensor in self._tensors if tensor.is_cuda]
        future: torch.futures.Future[Any] = torch.futures.Future(devices=cast(Any, devices))
        future.set_result(self._tensors)
        return future
