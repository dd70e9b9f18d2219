"""Paths from users. Job files and `--flag=~/x` pass them on without a shell's expansion."""

import os
from pathlib import Path


def expanded(text: str) -> Path:
    return Path(os.path.expanduser(text))


def from_env(name: str) -> Path | None:
    """The path in that variable, unless it is unset or blank."""
    text = os.environ.get(name, "")
    return expanded(text) if text.strip() else None
