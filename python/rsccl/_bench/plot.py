"""What a run found, as latency over size: a panel for each call, a line for each backend."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

from rsccl._bench.results import Case, Result, describe, format_size

SUFFIXES = (".svg", ".png", ".pdf")
PANELS_ACROSS = 2
PANEL_INCHES = (4.6, 3.2)
MAX_TICKS = 6

Lines = dict[str, dict[int, float]]


def draw(path: str, setup: dict[str, Any], found: list[tuple[Case, list[Result]]]) -> None:
    # Imported here because matplotlib is optional.
    import matplotlib
    from matplotlib.figure import Figure

    panels = _panels(found)
    across = min(len(panels), PANELS_ACROSS) or 1
    down = math.ceil(len(panels) / across) or 1
    width, height = PANEL_INCHES
    figure = Figure(figsize=(width * across, height * down + 0.4), layout="constrained")
    figure.suptitle("\n".join(describe(setup)), fontsize="small", wrap=True)
    for index, (title, lines) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(down, across, index, title=title, ylabel="latency, µs")
        _draw_panel(axes, lines, setup["backends"])
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)


def _panels(found: list[tuple[Case, list[Result]]]) -> dict[str, Lines]:
    panels: dict[str, Lines] = defaultdict(lambda: defaultdict(dict))
    for case, results in found:
        for result in results:
            if result.latency_us is not None and case.bytes > 0:
                panels[case.title][result.backend][case.bytes] = result.latency_us
    return panels


def _draw_panel(axes: Any, lines: Lines, backends: list[str]) -> None:
    for backend, line in lines.items():
        sizes, latencies = zip(*sorted(line.items()), strict=True)
        axes.loglog(sizes, latencies, "o-", label=backend, color=f"C{backends.index(backend)}")
    measured = sorted({size for line in lines.values() for size in line})
    ticks = measured[:: math.ceil(len(measured) / MAX_TICKS)]
    axes.set_xticks(ticks, [format_size(size) for size in ticks])
    axes.set_xticks([], minor=True)
    axes.grid(alpha=0.3)
    axes.legend()
