"""Loads the extension, once sure that it was built for the torch that is running.

Torch has no stable interface for backends. Under another version the extension fails to load, or
crashes.
"""

import importlib.metadata
import importlib.util
import json
import mmap
import re
import shlex
import sys

import torch


def _built_for(path: str) -> str | None:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
        start = image.find(b"<rsccl built for torch ")
        found = re.match(rb"<rsccl built for torch (\S+)>", image[start : start + 80])
    return found[1].decode() if found else None


def _source() -> str:
    """What to give pip so that it builds this package again."""
    try:
        origin = json.loads(importlib.metadata.distribution("rsccl").read_text("direct_url.json"))  # type: ignore[arg-type]
    except (importlib.metadata.PackageNotFoundError, TypeError):
        origin = {}
    if vcs := origin.get("vcs_info"):
        return shlex.quote(f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}")
    if "url" in origin and not origin["url"].endswith(".whl"):
        return shlex.quote(origin["url"])
    return "<a clone of rsccl>"


def _check_build() -> None:
    spec = importlib.util.find_spec("rsccl._native")
    built_for = _built_for(spec.origin) if spec and spec.origin else None
    running = torch.__version__.split("+")[0]
    if built_for == running:
        return
    problem = f"was built for torch {built_for}" if built_for else "has no compiled extension"
    raise ImportError(
        f"rsccl {problem}, but torch {running} is installed. Rebuild it with:\n"
        f"    {shlex.quote(sys.executable)} -m pip install "
        f"--force-reinstall --no-deps --no-cache-dir {_source()}"
    )


_check_build()

import rsccl._native as native  # noqa: E402

__all__ = ["native"]
