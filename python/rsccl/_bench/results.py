"""What a run found, as a table and as JSON."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

FORMAT_VERSION = 1
GPU_COLUMNS = ("size", "backend", "latency µs", "ratio", "bus GB/s", "host µs", "ratio")


@dataclasses.dataclass(frozen=True)
class Case:
    op: str
    dtype: str
    mode: str
    bytes: int

    @property
    def title(self) -> str:
        return f"{self.op}, {self.dtype}, {self.mode}"


@dataclasses.dataclass
class Result:
    """One backend on one case. Times are medians over turns; ratios are to the first backend."""

    backend: str
    status: str = "ok"
    """One of "ok", "wrong" (the output was) and "refused" (the call raised)."""
    detail: str | None = None
    latency_us: float | None = None
    latency_ratio: float | None = None
    bus_gb_per_s: float | None = None
    host_us: float | None = None
    host_ratio: float | None = None
    calls_per_turn: int | None = None
    latency_us_by_turn: list[float] = dataclasses.field(default_factory=list)
    host_us_by_turn: list[float] = dataclasses.field(default_factory=list)


def format_size(size: int) -> str:
    for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if size >= unit:
            return f"{size / unit:.4g} {name}"
    return f"{size} B"


def describe(setup: dict[str, Any]) -> list[str]:
    ranks = f"{setup['ranks']} rank{'s' * (setup['ranks'] > 1)}"
    lines = [f"{ranks} on {setup['hardware']}, torch {setup['torch']}"]
    if setup["ranks_share_gpus"]:
        sharing = "under MPS" if setup["mps"] else "in time slices"
        lines += [f"Ranks share a GPU {sharing}, and NCCL uses sockets: no GPU link is measured."]
    return lines


class Table:
    """Prints results as they arrive."""

    def __init__(self, setup: dict[str, Any]) -> None:
        self._columns = GPU_COLUMNS if setup["device"] == "cuda" else GPU_COLUMNS[:-2]
        self._title = ""
        print(*describe(setup), sep="\n")
        print(
            f"Medians of {setup['repeats']} turns; ratios are times over {setup['backends'][0]}'s."
        )

    def add(self, case: Case, results: list[Result]) -> None:
        if case.title != self._title:
            self._title = case.title
            print(f"\n{case.title}\n{self._row(*self._columns)}")
        for result in results:
            lead = (format_size(case.bytes), result.backend)
            if result.status == "ok":
                latency = (result.latency_us, result.latency_ratio, result.bus_gb_per_s)
                figures = (*latency, result.host_us, result.host_ratio)
                row = self._row(*lead, *("-" if f is None else f"{f:,.2f}" for f in figures))
            else:
                row = f"{self._row(*lead)}  {result.status}: {result.detail}"
            print(row, flush=True)

    def _row(self, *cells: str) -> str:
        return " ".join(f"{cell:>11}" for cell in cells[: len(self._columns)])


def to_json(setup: dict[str, Any], found: list[tuple[Case, list[Result]]]) -> str:
    rows = [
        {**dataclasses.asdict(case), **dataclasses.asdict(result)}
        for case, results in found
        for result in results
    ]
    return json.dumps({"version": FORMAT_VERSION, "setup": setup, "results": rows}, indent=1) + "\n"
