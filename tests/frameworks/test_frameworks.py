"""Scripts that know nothing of rsccl train on it. Each leaves its `losses` and `weights`."""

import importlib.util
import os
import runpy
import sys
from pathlib import Path

import pytest

from harness.checks import counting
from rsccl import _launcher

SCRIPTS = Path(__file__).with_name("scripts")


def _run_script(me, script, arguments, folder):
    os.chdir(folder)
    if script == "with_deepspeed.py":
        import deepspeed

        # Spares a minute of compiling an operator that only inference uses.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    sys.argv = [script, me.device.type, *arguments]
    with counting() as counts:
        left = runpy.run_path(str(SCRIPTS / script), run_name="__main__")
    return left["losses"], left["weights"].tolist(), counts


@pytest.mark.parametrize(
    ("package", "script", "arguments", "operations"),
    [
        ("transformers", "with_trainer.py", [], {"all_reduce", "all_gather", "broadcast"}),
        ("lightning", "with_lightning.py", [], {"all_reduce", "broadcast", "barrier"}),
        ("lightning", "with_lightning.py", ["rsccl"], {"all_reduce", "broadcast", "barrier"}),
        ("deepspeed", "with_deepspeed.py", [], {"all_reduce", "all_gather", "reduce_scatter"}),
    ],
    ids=["trainer", "lightning", "lightning-by-name", "deepspeed"],
)
def test_it_trains(launch, device, mps_client, tmp_path, package, script, arguments, operations):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")

    def environment(rank):
        variables = {"HF_HUB_OFFLINE": "1", "DS_ACCELERATOR": device, "TORCHELASTIC_RUN_ID": "0"}
        if not arguments:
            variables["RSCCL_REPLACE"] = "nccl,gloo"
        if device == "cuda" and _launcher.gpu_count() < 2:
            # Frameworks want a GPU for each rank of a node, so each rank is a node.
            variables.update(mps_client, LOCAL_WORLD_SIZE="1", GROUP_RANK=str(rank))
        return variables

    started = launch(2, device, None, env=environment, fresh=True)
    results = started.run(_run_script, script, arguments, tmp_path, timeout=300)
    (losses, weights, counts), (_, other_weights, _) = results
    assert losses[-1] < 0.8 * losses[0]
    assert weights == other_weights
    assert counts.keys() >= operations
    assert counts["all_reduce"] >= len(losses) // 2
    assert started.leave(destroy=False) == [0, 0]
