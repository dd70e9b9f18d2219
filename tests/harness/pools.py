"""Ranks that outlive a test, because starting them costs more than most tests do."""

from harness.ranks import Ranks

MOST_POOLS = 5


class Pools:
    """Hands out `Ranks`, reusing those that were started alike and have not failed."""

    def __init__(self, gpu_environment):
        self._gpu_environment = gpu_environment
        self._pools = {}

    def __call__(self, size, device="cpu", backend="rsccl", *, env=None, fresh=False):
        """With `backend=None` the ranks have no group, whatever their last user left behind."""
        env = {**(self._gpu_environment if device == "cuda" else {}), **(env or {})}
        key = (size, device, backend, fresh, *sorted(env.items()))
        ranks = self._pools.pop(key, None)
        if ranks is not None and ranks.failed:
            ranks.kill()
            ranks = None
        if ranks is None:
            if len(self._pools) >= MOST_POOLS:
                self._retire(next(iter(self._pools)))
            ranks = Ranks(size, device, backend, env=env, fresh=fresh)
        self._pools[key] = ranks
        if backend is None:
            ranks.reset()
        return ranks

    def _retire(self, key):
        ranks = self._pools.pop(key)
        try:
            if not ranks.failed:
                codes = ranks.leave()
                assert codes == [0] * ranks.size, f"ranks {key} exited with {codes}"
        finally:
            ranks.kill()

    def close(self):
        if self._pools:
            try:
                self._retire(next(iter(self._pools)))
            finally:
                self.close()
