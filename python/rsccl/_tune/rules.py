"""Turns the times of all contenders into a table's rules."""

from __future__ import annotations

import math
import statistics
from typing import Any

from rsccl._tune.trials import ORDINARY, PEER_MEMORY, Contender, Times

Results = dict[str, dict[Contender, Times]]
"""By case. Each case's first contender is the default."""
Rules = list[dict[str, Any]]

# An algorithm must beat the default by this much to displace it.
MARGIN = 0.95
# Copy engines leave the multiprocessors to the program, which is worth a little time.
COPY_ENGINES_BONUS = 0.9
# Ranks do not know each other's sizes in these, so one algorithm serves all sizes.
ONE_FOR_ALL_SIZES = ("all_to_all", "gather", "scatter", "send_recv")


def rules(case: str, results: dict[Contender, Times], link: str) -> Rules:
    default = next(iter(results))
    times = {c.algorithm: t for c, t in results.items() if c == default or c.link == link}
    weights = {default.algorithm: MARGIN, "copy_engines": COPY_ENGINES_BONUS}
    sizes = list(results[default])

    def best(size: int) -> str:
        judged = sizes if case in ONE_FOR_ALL_SIZES else [size]

        def cost(name: str) -> float:
            logs = (math.log(times[name].get(at, math.inf)) for at in judged)
            return math.log(weights.get(name, 1)) + statistics.fmean(logs)

        return min(times, key=cost)

    return [
        {
            "up_to_bytes": size,
            "algorithm": best(size),
            "microseconds": {name: each[size] for name, each in times.items() if size in each},
        }
        for size in sizes
    ]


def gain(of: Rules) -> float:
    """How many times as fast as the default they are: the geometric mean over the sizes."""
    times = [(rule["microseconds"], rule["algorithm"]) for rule in of]
    return statistics.geometric_mean(next(iter(each.values())) / each[name] for each, name in times)


def choose(results: Results, links: list[str]) -> tuple[str, dict[str, Rules]]:
    """A group has one link of rsccl's own. It is the one that gains most over all cases."""
    by_link = {link: {c: rules(c, it, link) for c, it in results.items()} for link in links}
    link = max(links, key=lambda link: math.prod(map(gain, by_link[link].values())))
    return link, by_link[link]


def table(hardware: str, link: str, by_case: dict[str, Rules]) -> dict[str, Any]:
    others = dict(by_case)
    return {
        "hardware": hardware,
        "link": link,
        "ordinary": others.pop(ORDINARY),
        "peer_memory": others.pop(PEER_MEMORY, []),
        "operations": others,
    }
