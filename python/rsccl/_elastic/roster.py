"""How a job's workers agree on its members, through one key of a store that outlives them.

Any worker may propose the next generation of members, and the first proposal stands. Those listed
then form the group from their handles. If that fails, its error says whom to leave out next.
"""

import collections
import dataclasses
import hashlib
import json
import time
from collections.abc import Callable, Collection, Iterable
from datetime import timedelta

import torch.distributed as dist

from rsccl import _reforming
from rsccl._extension import native

_FORMAT = 1
_KEY = "rsccl/elastic/members"
_POLL_SECONDS = 0.05
# What a worker's own key holds while it trains, in place of the last generation that it came to.
_TRAINING = 0
# How often the same members may fail to meet though all have come, as when their settings differ.
# A newcomer gives up first, since it is the likelier cause.
_NEWCOMER_TRIES, _MEMBER_TRIES = 4, 16
# Each time that a newcomer adds itself, the whole job stops to meet.
_MOST_ARRIVALS = 8


@dataclasses.dataclass(frozen=True)
class Generation:
    number: int = 0
    handles: tuple[str, ...] = ()
    is_finished: bool = False

    def encode(self) -> str:
        return json.dumps({"format": _FORMAT, **dataclasses.asdict(self)})

    @classmethod
    def decode(cls, text: bytes) -> "Generation":
        fields = json.loads(text)
        if fields.get("format") != _FORMAT:
            raise ValueError("rsccl: the store holds an elastic job of another version of rsccl")
        return cls(fields["number"], tuple(fields["handles"]), fields["is_finished"])


class _Superseded(Exception):
    """A later generation has been proposed."""


class Roster:
    def __init__(
        self, store: dist.Store, backend: native.Backend, min_size: int, timeout: timedelta
    ) -> None:
        self._store, self._backend = store, backend
        self._min_size, self._timeout = min_size, timeout
        self._handle = backend._handle()
        self._read_at = 0.0
        self._tried = 0
        self.formed = Generation()
        self._latest = Generation.decode(store.compare_set(_KEY, "", self.formed.encode()))

    def has_changed(self) -> bool:
        """Whether the members are to change. To spare the store, it may say so late."""
        if time.monotonic() >= self._read_at + _POLL_SECONDS:
            self._read()
        return self._latest.number > self._tried

    def finish(self) -> None:
        while not self._read().is_finished:
            self._propose(self._latest.handles, is_finished=True)

    def meet(self, lost_ranks: Iterable[int]) -> bool:
        """Forms the next group that can be formed. False if the job has finished."""
        gone = {self.formed.handles[rank] for rank in lost_ranks}
        is_member, began, first = bool(self.formed.handles), time.monotonic(), self._tried + 1
        failures: collections.Counter[tuple[str, ...]] = collections.Counter()
        arrivals = 0
        while not (latest := self._read()).is_finished:
            # One that comes back after it was left out is not gone.
            gone.intersection_update(latest.handles)
            if self._handle not in latest.handles:
                if (arrivals := arrivals + 1) > _MOST_ARRIVALS and not self.formed.handles:
                    raise dist.DistBackendError(
                        "rsccl: the job's workers keep leaving this one out, as they do if they "
                        "cannot reach it; check RSCCL_SOCKET_IFNAME and the firewall"
                    )
                # To a worker that was left out, all the others seem to have left.
                gone, is_member, began, first = set(), False, time.monotonic(), latest.number + 1
                self._sign(first)
                self._propose([*latest.handles, self._handle])
            elif latest.number == self._tried or not gone.isdisjoint(latest.handles):
                self._propose([it for it in latest.handles if it not in gone])
            elif len(latest.handles) < self._min_size:
                time.sleep(_POLL_SECONDS)
                began = time.monotonic()
            elif (error := self._try(latest)) is None:
                return True
            else:
                gone = {latest.handles[rank] for rank in native.lost_ranks(str(error))}
                if time.monotonic() >= began + self._timeout.total_seconds():
                    self._evict_absent(first, is_member)
                    began, first = time.monotonic(), self._tried + 1
                    failures.clear()
                elif not gone and not isinstance(error, _Superseded):
                    failures[latest.handles] += 1
                    if failures[latest.handles] >= (
                        _MEMBER_TRIES if is_member else _NEWCOMER_TRIES
                    ):
                        self._remove(lambda handle: handle == self._handle)
                        raise error
        return False

    def _try(self, generation: Generation) -> Exception | None:
        def keep_waiting() -> None:
            if self.has_changed():
                raise _Superseded

        self._tried, handles = generation.number, generation.handles
        self._sign(generation.number)
        try:
            _reforming.reform(self._backend, self._tried, handles, self._timeout, keep_waiting)
        except (dist.DistBackendError, _Superseded) as error:
            return error
        self.formed = generation
        self._sign(_TRAINING)
        return None

    def _evict_absent(self, since: int, is_member: bool) -> None:
        """Leaves out those who have not come for a whole timeout. They join again if they wake.

        A newcomer cannot tell how long a step takes, so it never evicts a worker that is training.
        """

        def is_absent(handle: str) -> bool:
            came = int(self._store.get(_key_of(handle)))
            return came < since and (is_member or came != _TRAINING)

        self._remove(is_absent)

    def _remove(self, must_go: Callable[[str], bool]) -> None:
        while self._handle in (latest := self._read()).handles and not latest.is_finished:
            kept = [handle for handle in latest.handles if not must_go(handle)]
            if len(kept) == len(latest.handles):
                return
            self._propose(kept)

    def _sign(self, number: int) -> None:
        self._store.set(_key_of(self._handle), str(number))

    def _read(self) -> Generation:
        self._latest, self._read_at = Generation.decode(self._store.get(_KEY)), time.monotonic()
        return self._latest

    def _propose(self, handles: Collection[str], is_finished: bool = False) -> None:
        proposal = Generation(self._latest.number + 1, tuple(handles), is_finished)
        self._store.compare_set(_KEY, self._latest.encode(), proposal.encode())


def _key_of(handle: str) -> str:
    return f"rsccl/elastic/came/{hashlib.sha256(handle.encode()).hexdigest()[:16]}"
