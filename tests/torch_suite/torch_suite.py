"""Runs single tests of torch's own `distributed_test` on the harness's ranks."""

import ast
import functools
import os
import sys
import types
import unittest
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

MODULE = "torch.testing._internal.distributed.distributed_test"
SOURCE = Path(torch.__file__).parents[1].joinpath(*MODULE.split(".")).with_suffix(".py")
GPU_GUARDS = ("skip_if_no_gpu", "skip_if_lt_x_gpu")
# These tests use the GPU under nccl, and the CPU otherwise.
NCCL_GUARDS = ("nccl_skip_if_lt_x_gpu", "require_n_gpus_for_nccl_backend")
# Under file:// it reloads a static-graph DDP model in mid-training, which goes wrong on gloo too.
NOT_FROM_A_FILE = ("test_DistributedDataParallel",)


@functools.cache
def names():
    """The suite's tests, as {"cpu": [...], "cuda": [...]}, read without importing it."""
    found = {"cpu": [], "cuda": []}
    for node in ast.walk(ast.parse(SOURCE.read_text())):
        if isinstance(node, ast.ClassDef) and node.name == "_DistTestBase":
            for test in node.body:
                if isinstance(test, ast.FunctionDef) and test.name.startswith("test_"):
                    guards = tuple(map(ast.unparse, test.decorator_list))
                    if not any(guard.startswith(GPU_GUARDS) for guard in guards):
                        found["cpu"].append(test.name)
                    if any(guard.startswith(GPU_GUARDS + NCCL_GUARDS) for guard in guards):
                        found["cuda"].append(test.name)
    return found


def run_test(me, name, folder):
    """Does for one rank what the suite's own launcher would, but leaves the process running."""
    from torch.testing._internal.common_distributed import TEST_SKIPS
    from torch.testing._internal.common_utils import set_rng_seed

    suite = me.cached("suite", lambda: _load(me))
    case = type("Case", (suite.TestDistBackend, suite.DistributedTest._DistTestBase), {})(name)
    if getattr(getattr(case, name), "__unittest_skip__", False):
        pytest.skip(getattr(case, name).__unittest_skip_why__)
    case.rank, case.file_name = me.rank, str(folder / "store")
    suite.INIT_METHOD = "env://" if name in NOT_FROM_A_FILE else f"file://{folder / 'second-store'}"
    suite.Barrier.barrier_id = 0
    debug_level = dist.get_debug_level()
    timeout = timedelta(seconds=suite.CUSTOM_PG_TIMEOUT.get(name, 30))
    with mock.patch.dict(os.environ, TEMP_DIR=str(folder)):
        me.init(suite.BACKEND, timeout=timeout)
        set_rng_seed(1234)
        try:
            getattr(case, name)()
        except unittest.SkipTest as skip:
            pytest.skip(str(skip))
        except SystemExit as stop:
            pytest.skip({skip.exit_code: skip.message for skip in TEST_SKIPS.values()}[stop.code])
        finally:
            dist.set_debug_level(debug_level)


def _load(me):
    from torch.testing._internal import common_distributed

    for feature in ("gpu", "cuda", "ddp", "subgroup", "plugin"):
        common_distributed.DistTestCases.backend_feature[feature].add("rsccl")
    tree = ast.parse(SOURCE.read_text())
    suite = sys.modules[MODULE] = types.ModuleType(MODULE)
    if me.device.type == "cuda" and torch.cuda.device_count() < me.size:
        _pretend_each_rank_has_a_gpu(common_distributed, me.size)
        suite.own_gpu = functools.partial(_own_gpu, me.device)
        tree = ast.fix_missing_locations(_WrapDevices().visit(tree))
    exec(compile(tree, SOURCE, "exec"), vars(suite))
    # Where torchvision is installed, some tests add a ResNet-50 and take over a minute.
    suite.HAS_TORCHVISION = False
    return suite


def _pretend_each_rank_has_a_gpu(helpers, size):
    def needs(gpus, **_):
        return unittest.skipIf(gpus > size, f"needs {gpus} GPUs")

    helpers.skip_if_no_gpu = needs(size)
    helpers.skip_if_lt_x_gpu = needs
    helpers.nccl_skip_if_lt_x_gpu = lambda backend, gpus: needs(gpus)
    helpers.require_n_gpus_for_nccl_backend = lambda gpus, backend: needs(gpus)
    index = torch.cuda.current_device()
    helpers.init_multigpu_helper = lambda size, backend: {rank: [index] for rank in range(size)}


def _own_gpu(device, value):
    """`device` in place of whichever GPU `value` names."""
    if isinstance(value, list):
        return [_own_gpu(device, item) for item in value]
    if isinstance(value, dict):
        return {key: _own_gpu(device, item) for key, item in value.items()}
    if type(value) is int:
        return device.index
    if isinstance(value, str | torch.device) and str(value).startswith("cuda:"):
        return type(value)(device)
    return value


class _WrapDevices(ast.NodeTransformer):
    """The suite takes a rank for a GPU's index. This sends those values through `own_gpu`."""

    FUNCTIONS = ("cuda", "to", "device", "set_device", "synchronize", "set_device_index", "Stream")
    KEYWORDS = ("device", "device_id", "device_ids", "output_device", "map_location")

    def visit_Call(self, call):
        self.generic_visit(call)
        if getattr(call.func, "attr", None) in self.FUNCTIONS:
            call.args = [self._wrap(argument) for argument in call.args]
        for keyword in call.keywords:
            if keyword.arg in self.KEYWORDS:
                keyword.value = self._wrap(keyword.value)
        return call

    def _wrap(self, value):
        if isinstance(value, ast.Starred):
            return value
        return ast.copy_location(ast.Call(ast.Name("own_gpu", ast.Load()), [value], []), value)
