"""The command line of `rsccl bench`."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Callable, Collection
from os.path import expanduser

from rsccl._bench.operations import OPERATIONS

DTYPES = ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8")
MODES = ("blocking", "async")
UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
RANGE_STEP = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ranks", type=_count, help="how many ranks to start (default: 2; omit under torchrun)")
    add("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    add(
        "--backends",
        type=_names(None),
        metavar="A,B",
        help="ratios are to the first (default: rsccl, then gloo or nccl)",
    )
    add(
        "--ops",
        type=_names(OPERATIONS),
        default="all_reduce",
        metavar="A,B",
        help=f"all, or any of {', '.join(OPERATIONS)} (default: %(default)s)",
    )
    add(
        "--sizes",
        type=parse_sizes,
        default="1K:16M",
        metavar="A,B:C",
        help=f"bytes in the larger buffer; B:C goes up {RANGE_STEP}-fold (default: %(default)s)",
    )
    add(
        "--dtypes",
        type=_names(DTYPES),
        default="float32",
        metavar="A,B",
        help=f"all, or any of {', '.join(DTYPES)} (default: %(default)s)",
    )
    add(
        "--modes",
        type=_names(MODES),
        default="blocking",
        metavar="A,B",
        help="blocking, async (each call followed by its wait) or all (default: %(default)s)",
    )
    add("--repeats", type=_count, default=7, help="turns for each backend (default: %(default)s)")
    add("--seconds", type=_seconds, default=0.05, help="length of a turn (default: %(default)s)")
    add("--timeout", type=_seconds, default=120.0, help="of the groups (default: %(default)s s)")
    add("--mps", action="store_true", help="let ranks that share a GPU run side by side")
    add(
        "--json",
        type=expanduser,
        metavar="FILE",
        help="also write the results as JSON; - replaces the table",
    )
    add(
        "--plot",
        type=expanduser,
        metavar="FILE",
        help="also draw latency over size, as .svg, .png or .pdf",
    )


def parse_sizes(text: str) -> list[int]:
    sizes = []
    for item in text.split(","):
        first, is_range, last = item.partition(":")
        size, end = _size(first), _size(last if is_range else first)
        if end < size:
            raise argparse.ArgumentTypeError(f"the range {item} ends before it starts")
        while size < end:
            sizes.append(size)
            size *= RANGE_STEP
        sizes.append(end)
    return sizes


def _size(text: str) -> int:
    match = re.fullmatch(r"([1-9]\d*)(?:([KMG])I?)?B?", text.strip().upper())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512, 4K, 25M or 1G")
    return int(match[1]) * UNITS[match[2] or ""]


def _names(known: Collection[str] | None) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if known is not None and text == "all":
            return list(known)
        names = list(dict.fromkeys(name.strip() for name in text.split(",")))
        for name in names:
            if known is not None and name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return names

    return parse


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above zero")
