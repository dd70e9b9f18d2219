"""Data-parallel training whose workers may die, stall and join at any time."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from rsccl import _reforming
from rsccl._communicator import Communicator
from rsccl._elastic.roster import Roster
from rsccl._elastic.state import Buffers, Stateful, share_newest
from rsccl._extension import native

__all__ = ["Job", "reset_ddp"]

_log = logging.getLogger(__name__)
# A fault of the program itself, such as calls that do not match, would recur for ever.
_MOST_FAILURES_IN_A_ROW = 5


class Job:
    """Makes the default process group, with this worker alone in it until :meth:`run` begins.

    All workers use one `store`, which must outlive them. Training waits while there are fewer than
    `min_size`. A worker that keeps the others waiting for twice the `timeout` is left out, and
    joins again if it goes on.
    """

    def __init__(
        self,
        store: dist.Store,
        *,
        min_size: int = 1,
        timeout: timedelta = timedelta(minutes=5),
        options: native.Options | None = None,
    ) -> None:
        if min_size < 1 or timeout <= timedelta(0):
            raise ValueError("rsccl: a job's min_size and timeout must be positive")
        dist.init_process_group(
            "rsccl", store=store, rank=0, world_size=1, timeout=timeout, pg_options=options
        )
        self.step: int = 0
        """How many steps the state has behind it. Set it after loading a checkpoint."""
        self._comm = Communicator.of()
        self._roster = Roster(store, self._comm._backend, min_size, timeout)
        self._shared_in = 0

    def run(
        self, backward: Callable[[int], object], steps: int, state: Sequence[Stateful]
    ) -> Iterator[int]:
        """Yields each step's number once ``backward(step)`` has run with no failure of the group.

        The loop's body then applies the gradients, and calls no collective. After a failure the
        workers meet again, those that are behind get the newest `state`, and the step is repeated.
        """
        parts = [part for part in state if isinstance(part, torch.nn.Module)]
        modules = list(torch.nn.ModuleList(parts).modules())
        models = _ddp_models(modules)
        lost: list[int] | None = []
        buffers: Buffers | None = None
        failures, members = 0, self._roster.formed.handles
        while lost is None or self._roster.meet(lost):
            # Not before the meeting, which waits until the failed step has left the GPU.
            if buffers is not None:
                buffers.restore()
            buffers = None
            try:
                if lost is not None:
                    self._catch_up(state, models)
                if self.step < steps:
                    buffers = Buffers(modules)
                    backward(self.step)
                must_meet = self._confirm()
            except Exception:
                failure = _reforming.failure_of(self._comm._backend)
                failures = failures + 1 if members == self._roster.formed.handles else 1
                if failure is None or failures > _MOST_FAILURES_IN_A_ROW:
                    raise
                _log.warning("step %d failed, so the workers meet again: %s", self.step, failure)
                lost, members = native.lost_ranks(str(failure)), self._roster.formed.handles
                continue
            if self.step >= steps:
                # Every member has come this far, so none needs this one any more.
                return self._roster.finish()
            failures, buffers, lost = 0, None, [] if must_meet else None
            self.step += 1
            yield self.step - 1
        if self.step < steps:
            raise dist.DistBackendError("rsccl: the job has finished without this worker")

    def _catch_up(self, state: Sequence[Stateful], models: list[DistributedDataParallel]) -> None:
        self.step = share_newest(self._comm, state, self.step, self._shared_in)
        self._shared_in = self._roster.formed.number
        # Torch names a new group by this count, in which a newcomer is behind.
        count = torch.tensor([c10d._world.group_count], device="cpu")
        self._comm.all_reduce(count, dist.ReduceOp.MAX)
        c10d._world.group_count = int(count)
        for model in models:
            reset_ddp(model)

    def _confirm(self) -> bool:
        """Raises unless this step's results are good. Says whether the members are to change."""
        # It waits for the GPU. A rank whose work was aborted there takes no part in what follows.
        self._comm.barrier()
        changes = self._comm.rank == 0 and self._roster.has_changed()
        self._comm.all_reduce(flag := torch.tensor([changes], device="cpu"))
        return bool(flag)


def reset_ddp(model: DistributedDataParallel) -> None:
    """Lets `model` go on after its group was re-formed. All ranks call it.

    DDP keeps what a failed step had begun, and a newcomer's buckets differ from the others'.
    """
    _check_model(model)
    model._update_process_group(model.process_group)
    # This gives all ranks rank 0's buckets. The next step then finds their best order again.
    model.reducer._push_all_rebuilt_params()
    model.reducer._rebuild_buckets()
    model._update_process_group(model.process_group)
    model.require_forward_param_sync = True


def _ddp_models(modules: list[torch.nn.Module]) -> list[DistributedDataParallel]:
    models = [module for module in modules if isinstance(module, DistributedDataParallel)]
    for model in models:
        _check_model(model)
    for thing in gc.get_objects():
        is_left_out = issubclass(type(thing), DistributedDataParallel) and thing not in models
        if is_left_out and getattr(thing, "process_group", None) is dist.group.WORLD:
            raise ValueError(
                "rsccl: the job's state must hold the DistributedDataParallel model itself, not "
                "its `.module`; else a newcomer's buckets would differ from the others'"
            )
    return models


def _check_model(model: DistributedDataParallel) -> None:
    if model.static_graph:
        raise ValueError(
            "rsccl: with static_graph=True a newcomer's first step differs from the others', so "
            "the model's group cannot change"
        )
