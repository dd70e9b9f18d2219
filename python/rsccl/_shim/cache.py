"""Keeps compiled shims in a folder that many processes on many hosts may use at once.

A shim appears by one rename, complete, and is never replaced. So readers need no lock, and a lock
only saves the work of compiling twice.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rsccl import _paths
from rsccl._shim import compiler
from rsccl._shim.compiler import BuildError, Torch

REMEDY = "set XDG_CACHE_HOME to a folder that can be written"


def default_folder() -> Path:
    try:
        return Path(_paths.from_env("XDG_CACHE_HOME") or Path.home() / ".cache", "rsccl", "shims")
    except RuntimeError:
        raise BuildError(f"there is no home folder to keep it in; {REMEDY}") from None


def obtain(torch: Torch, folder: Path) -> Path:
    """The shim for `torch` in `folder`, which is compiled first if nobody has done so."""
    entry = folder.absolute() / f"{torch.version}-{compiler.identity(torch)}"
    shim = entry / torch.shim_name
    if os.path.exists(shim):
        return shim
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_turn(Path(f"{entry}.lock")))
            # Changing the folder also makes an NFS client forget that the shim was not there.
            private = stack.enter_context(tempfile.TemporaryDirectory(prefix="draft-", dir=folder))
        except OSError as error:
            raise BuildError(f"{folder} cannot be written ({error.strerror}); {REMEDY}") from None
        if not shim.exists():
            # Unlike the private folder, this one may be read by other users.
            _publish(torch, Path(private, entry.name), shim)
    return shim


def _publish(torch: Torch, draft: Path, shim: Path) -> None:
    print(
        f"[rsccl] compiling the shim for torch {torch.version}, once", file=sys.stderr, flush=True
    )
    draft.mkdir()
    compiler.build(torch, draft / shim.name)
    with open(draft / shim.name, "rb") as file:
        os.fsync(file.fileno())
    try:
        draft.rename(shim.parent)
    except OSError:
        # Where locks do not reach across hosts, another may have been first.
        if not shim.exists():
            raise


@contextlib.contextmanager
def _turn(path: Path) -> Iterator[None]:
    """Waits for others that compile, and shares their failure, or each rank would repeat it."""
    # Opened at its end, the file gives only the failures that come while this process waits.
    with open(path, "a+", encoding="utf-8") as lock:
        # Lustre, for one, can be mounted without locks.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        if failure := lock.read():
            raise BuildError(failure)
        try:
            yield
        except BuildError as error:
            lock.write(str(error))
            raise
