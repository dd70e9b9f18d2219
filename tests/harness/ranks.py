"""A set of rank processes, as the test that drives them sees it."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch

from harness import rank as inside
from rsccl import _launcher

# Ranks are forked from a server that has imported these, none of which starts CUDA.
PRELOADED = ["torch", "torch._dynamo", "pytest", "harness"]
# How long the other ranks get to report after one has failed.
GRACE_SECONDS = 2.0
OUTPUT_TAIL = 6000


class RankFailure(AssertionError):
    """A rank raised, died or did not answer in time."""


class Ranks:
    """`size` processes with torchrun's variables, and a default group of `backend` unless None.

    `env` is a dict, or a function from rank to dict. Variables that `import torch` reads need
    `fresh=True`, which starts new interpreters (seconds each) instead of forking. `timeout` is
    the default group's, in seconds. The test's process holds the store. With `hosts`, each rank
    poses as on the host of that number, and rsccl's TCP link joins them.
    """

    def __init__(
        self,
        size,
        device="cpu",
        backend="rsccl",
        *,
        env=None,
        timeout=60,
        fresh=False,
        set_device=True,
        hosts=None,
    ):
        self.size = size
        self.failed = False
        self._store = _launcher.serve_store()
        self._folder = tempfile.TemporaryDirectory(prefix="ranks-")
        self._pipes, self._processes = [], []
        self._output_before_call = [0] * size
        context = multiprocessing.get_context("spawn" if fresh else "forkserver")
        context.set_forkserver_preload(PRELOADED)
        try:
            for rank in range(size):
                environment, place = self._place(rank, device)
                if hosts:
                    environment["RSCCL_HOST_ID"] = f"host{hosts[rank]}"
                    environment["RSCCL_NETWORK_TRANSPORT"] = "tcp"
                environment.update((env(rank) if callable(env) else env) or {})
                me = inside.Rank(rank, size, place, backend, timedelta(seconds=timeout))
                ours, theirs = context.Pipe()
                process = context.Process(
                    target=inside.serve, args=(me, theirs, environment, self._log(rank))
                )
                with mock.patch.dict(os.environ, environment if fresh else {}):
                    process.start()
                theirs.close()
                self._pipes.append(ours)
                self._processes.append(process)
            self.run(inside.enter, set_device, timeout=180)
        except BaseException:
            self.kill()
            raise

    def _place(self, rank, device):
        environment = {
            **os.environ,
            **_launcher.rank_environment(rank, self.size, self._store.port),
        }
        if device == "cpu":
            return environment, torch.device("cpu")
        gpus = _launcher.gpu_count()
        if gpus < self.size:
            environment.update(_launcher.shared_gpu_environment(rank), LOCAL_RANK=str(rank % gpus))
        return environment, torch.device("cuda", rank % gpus)

    def _log(self, rank):
        return Path(self._folder.name, f"{rank}.log")

    @property
    def pids(self):
        return [process.pid for process in self._processes]

    def output(self, rank):
        """All that `rank` has written to stdout and stderr."""
        log = self._log(rank)
        return log.read_text(errors="replace") if log.exists() else ""

    def run(self, function, *args, on=None, timeout=120, **kwargs):
        """Calls module-level `function(me, *args, **kwargs)` on each rank; lists the results."""
        self.start(function, *args, on=on, **kwargs)
        return self.results(on=on, timeout=timeout)

    def start(self, function, *args, on=None, **kwargs):
        """The first half of `run`. `on` lists the ranks to call, by default all."""
        message = pickle.dumps((function, args, kwargs))
        for rank in self._chosen(on):
            self._output_before_call[rank] = len(self.output(rank))
            # `results` reports a rank that has died.
            with contextlib.suppress(ConnectionError):
                self._pipes[rank].send_bytes(message)

    def results(self, on=None, timeout=120):
        """The second half of `run`. Raises `RankFailure` with every rank's account."""
        chosen = self._chosen(on)
        failed_before, self.failed = self.failed, True
        answers = self._collect(chosen, timeout)
        kinds = {kind for kind, _ in answers.values()}
        if len(answers) < len(chosen) or kinds & {"raised", "died"}:
            raise RankFailure("\n".join(self._account(rank, answers) for rank in chosen))
        self.failed = failed_before
        for kind, value in answers.values():
            if kind == "skipped":
                pytest.skip(value)
        return [answers[rank][1] for rank in chosen]

    def _chosen(self, on):
        return list(range(self.size) if on is None else on)

    def _collect(self, chosen, timeout):
        waiting = {self._pipes[rank]: rank for rank in chosen}
        deadline = time.monotonic() + timeout
        answers = {}
        while waiting and (left := deadline - time.monotonic()) > 0:
            for pipe in multiprocessing.connection.wait(list(waiting), left):
                rank = waiting.pop(pipe)
                try:
                    answers[rank] = pickle.loads(pipe.recv_bytes())
                except (EOFError, ConnectionError):
                    answers[rank] = ("died", f"exit code {self.exit_code(rank)}")
                if answers[rank][0] in ("raised", "died"):
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        return answers

    def _account(self, rank, answers):
        kind, detail = answers.get(rank, ("did not answer", ""))
        if rank not in answers and self._processes[rank].is_alive():
            self._dump_stacks(rank)
        detail = "" if kind == "returned" else detail
        output = self.output(rank)[self._output_before_call[rank] :]
        return f"--- rank {rank} {kind}\n{detail}\n{output[-OUTPUT_TAIL:]}"

    def _dump_stacks(self, rank):
        before, deadline = len(self.output(rank)), time.monotonic() + GRACE_SECONDS
        os.kill(self.pids[rank], inside.DUMP_STACKS)
        # The main thread comes last, and this frame is below the test's own.
        while " in serve\n" not in self.output(rank)[before:] and time.monotonic() < deadline:
            time.sleep(0.02)

    def exit_code(self, rank, timeout=10):
        """Waits for `rank` to end. Negative for a signal, None if it is still running."""
        self._processes[rank].join(timeout)
        return self._processes[rank].exitcode

    def reset(self):
        """Destroys the default group, and gives the next one an empty store."""
        store = _launcher.serve_store()
        self.run(inside.move_to_store, store.port)
        self._store = store

    def leave(self, destroy=True, timeout=30):
        """Lets the ranks exit, and lists their codes. Only `fresh` ones finalize Python."""
        if destroy:
            self.run(inside.destroy, timeout=timeout)
        for pipe in self._pipes:
            with contextlib.suppress(ConnectionError):
                pipe.send_bytes(b"")
        return [self.exit_code(rank, timeout) for rank in range(self.size)]

    def kill(self):
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        self._store = None
        self._folder.cleanup()
