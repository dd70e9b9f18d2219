"""The `rsccl` command. A subcommand is a module with `add_arguments(parser)` and `run(args)`."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

COMMANDS = {
    "bench": "time collectives on several backends, side by side",
    "doctor": "check this machine and this installation",
    "status": "show what every rank of a running job is doing",
    "trace": "explain a failed or stalled job from its ranks' dumps",
    "tune": 'time the GPU all-reduce algorithms here, and save what "auto" should choose',
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="rsccl")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        # Only the chosen command is imported, so `doctor` runs where `bench` could not.
        if argv and argv[0] == name:
            module = importlib.import_module(f"rsccl._{name}")
            module.add_arguments(command)
            command.set_defaults(_run=module.run)
    args = parser.parse_args(argv)
    try:
        return int(vars(args).pop("_run")(args))
    except KeyboardInterrupt:
        return 130
