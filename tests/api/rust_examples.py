"""The Rust examples as real processes. `scripts/test tch` builds them, and names this file.

It does without the harness, which needs the Python package.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ESTIMATE_PI = ROOT / "target/debug/examples/estimate_pi"
DATA_PARALLEL = ROOT / "target/tch/debug/examples/data_parallel"


def run(*command, **variables):
    """Its output, or else its errors. `timeout` sends SIGTERM, so torchrun ends its ranks."""
    done = subprocess.run(
        ["timeout", "200", *command],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
    )
    return done.stdout if done.returncode == 0 else f"failed: {done.stderr}"


def under_torchrun(program):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
    return run(*launcher, "--local-addr=127.0.0.1", "--nproc-per-node=3", program)


def test_the_engine_meets_in_torchruns_store():
    assert under_torchrun(ESTIMATE_PI) == "3 ranks make pi 3.141592654\n"


def test_the_engine_meets_without_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    with subprocess.Popen(ESTIMATE_PI, env={**job, "RANK": "1", "WORLD_SIZE": "2"}) as other:
        first = run(ESTIMATE_PI, **job, RANK="0", WORLD_SIZE="2")
    assert (first, other.returncode) == ("2 ranks make pi 3.141592654\n", 0)


def test_a_missing_variable_is_named():
    assert "WORLD_SIZE is not set" in run(ESTIMATE_PI, RANK="0")


def test_three_ranks_train_as_one_does():
    alone, shared = (
        [float(line.split()[-1]) for line in output.splitlines()]
        for output in (run(DATA_PARALLEL), under_torchrun(DATA_PARALLEL))
    )
    assert len(alone) == 5 and alone[-1] < alone[0] / 5
    assert shared == pytest.approx(alone, abs=1e-3)
