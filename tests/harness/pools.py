"""Ranks that outlive a test, because starting them costs more than most tests do."""

from harness.ranks import Ranks

# Idle ranks hold memory, and MPS admits only 48 clients from all of pytest-xdist's workers.
MOST_RANKS = {"cpu": 14, "cuda": 6}


class Pools:
    """Hands out `Ranks`, reusing those that were started alike and have not failed."""

    def __init__(self, gpu_environment):
        self._gpu_environment = gpu_environment
        self._pools = {}

    def __call__(self, size, device="cpu", backend="rsccl", *, env=None, fresh=False, hosts=None):
        """With `backend=None` the ranks have no group, whatever their last user left behind."""
        env = {**(self._gpu_environment if device == "cuda" else {}), **(env or {})}
        key = (device, size, backend, fresh, hosts, *sorted(env.items()))
        ranks = self._pools.pop(key, None)
        if ranks is not None and ranks.failed:
            ranks.kill()
            ranks = None
        if ranks is None:
            self._make_room(size, device)
            ranks = Ranks(size, device, backend, env=env, fresh=fresh, hosts=hosts)
        self._pools[key] = ranks
        if backend is None:
            ranks.reset()
        return ranks

    def _make_room(self, size, device):
        oldest_first = [key for key in self._pools if key[0] == device]
        while oldest_first and size + sum(key[1] for key in oldest_first) > MOST_RANKS[device]:
            self._retire(oldest_first.pop(0))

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
