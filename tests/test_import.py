"""Being installed costs other programs nothing, and a broken installation explains itself."""

import json
import shutil
from pathlib import Path

import pytest

import rsccl
from harness.commands import python

LOOK_AROUND = """
import json, os, sys, torch
backends = torch.distributed.Backend
print(json.dumps({
    "modules": sorted(sys.modules),
    "threads": len(os.listdir("/proc/self/task")),
    "defaults": backends.default_device_backend_map,
    "registered": "rsccl" in backends.backend_list,
}))
"""
ONE_RANK = """
import torch, torch.distributed as dist
print("imported")
dist.init_process_group("rsccl", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1))
print("reduced")
"""


def test_importing_torch_registers_the_name_and_loads_next_to_nothing():
    loaded, plain = (
        json.loads(python("-c", LOOK_AROUND, env={"TORCH_DEVICE_BACKEND_AUTOLOAD": on}).stdout)
        for on in "10"
    )
    assert (loaded["registered"], plain["registered"]) == (True, False)
    assert (loaded["threads"], loaded["defaults"]) == (plain["threads"], plain["defaults"])
    added = set(loaded["modules"]) - set(plain["modules"])
    assert {name for name in added if name.startswith(("torch", "rsccl"))} == {
        "rsccl",
        "rsccl._register",
        "rsccl._replace",
    }


def test_importing_rsccl_first_works_even_without_autoloading():
    for on in "10":
        done = python("-c", "import rsccl" + ONE_RANK, env={"TORCH_DEVICE_BACKEND_AUTOLOAD": on})
        assert (done.stdout, done.stderr) == ("imported\nreduced\n", "")


@pytest.fixture
def package(tmp_path):
    """A copy of the installed package, which shadows it for programs run in `tmp_path`."""
    return Path(shutil.copytree(Path(rsccl.__file__).parent, tmp_path / "rsccl"))


def test_a_failure_to_register_does_not_break_torch(package):
    (package / "_replace.py").write_text("raise OSError('damaged')")
    done = python("-c", "import torch; print('imported')", cwd=package.parent)
    assert done.stdout == "imported\n"
    assert "damaged" in done.stderr
