"""Runs programs as a user would, in new interpreters."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python(*args, env=None, timeout=300, check=True, cwd=None):
    """Runs `python *args`, and returns the finished process with its output as text."""
    command = [sys.executable, *map(str, args)]
    with subprocess.Popen(
        command,
        env={**os.environ, **(env or {})},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except BaseException:
            # torchrun needs SIGTERM: it alone can reach the sessions that it started.
            for ending in (signal.SIGTERM, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, ending)
                    process.wait(10)
            raise
    assert not check or process.returncode == 0, f"{command} failed:\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def torchrun(size, *args, **how):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return python(*launcher, f"--nproc-per-node={size}", *args, **how)
