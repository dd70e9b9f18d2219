"""Real rank processes for tests. `conftest.py` offers them as the fixtures `ranks` and `launch`."""

from harness.pools import Pools
from harness.rank import Rank
from harness.ranks import RankFailure, Ranks

__all__ = ["Pools", "Rank", "RankFailure", "Ranks"]
