"""Each option and variable of torch's nccl backend is honoured, refused, or in the manual."""

import os
import re
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rsccl
from harness.checks import same
from harness.commands import ROOT
from rsccl import _memory, _native, _options

pytestmark = pytest.mark.skipif(not dist.is_nccl_available(), reason="this torch has no nccl")

MANUAL = (ROOT / "docs/nccl-settings.md").read_text()
# The names in the first cell of each row that has a second.
LISTED = set(re.findall(r"`(\S+?)`", " ".join(re.findall(r"^\|([^|]*)\| \S", MANUAL, re.M))))
KEY = "0123456789abcdef" * 4


def fields(thing):
    """Not rsccl's own way to find them, so that a field which that misses shows here."""
    names = (name for name in dir(thing) if not name.startswith("__"))
    return [name for name in names if not callable(getattr(thing, name))]


def nccl_options(**values):
    options = dist.ProcessGroupNCCL.Options()
    for name, value in values.items():
        if not hasattr(options, name):
            pytest.skip(f"this torch's nccl has no {name}")
        setattr(options, name, value)
    return options


def backend_of(group):
    return group._get_backend(torch.device("cpu"))


def test_every_option_is_known_and_in_the_manual():
    names = set(fields(nccl_options()))
    assert "is_high_priority_stream" in names
    assert names - _options.READ - _options.PASSED_OVER == set()
    assert names - LISTED - {"config"} == set()


def test_every_field_of_the_config_reaches_the_engine_or_has_a_reason():
    names = fields(nccl_options().config)
    assert "max_ctas" in names
    for name in names:
        given = nccl_options()
        value = "text" if getattr(given.config, name) is None else 1
        setattr(given.config, name, value)
        expected = {} if name in ("blocking", "split_share") else {name: value}
        assert _options.translate(given).nccl_config == expected
        assert f"config.{name}" in LISTED


def test_every_variable_in_torchs_library_is_in_the_manual():
    found = set()
    with open(Path(torch.__file__).with_name("lib") / "libtorch_cuda.so", "rb") as library:
        # The text of a string ends in a zero, and a symbol's name has digits before it.
        while block := library.read(1 << 24) + library.readline():
            found.update(re.findall(rb"(TORCH_NCCL_(?<!\wTORCH_NCCL_)[A-Z_]+)\0", block))
    names = {name.decode() for name in found}
    assert "TORCH_NCCL_BLOCKING_WAIT" in names
    assert names - LISTED == set()


def test_an_option_from_a_later_torch_is_refused_by_name_once_it_is_set():
    with mock.patch.object(_options, "PASSED_OVER", _options.PASSED_OVER - {"split_color"}):
        _options.translate(nccl_options())
        with pytest.raises(ValueError, match=r"pg_options\.split_color is set"):
            _options.translate(nccl_options(split_color=3))


def test_a_field_that_this_nccl_cannot_read_is_refused_by_name():
    if _native.nccl_version() >= (2, 32, 3):
        assert rsccl.Options(nccl_config={"nvls_host_mode": 1}).nccl_config == {"nvls_host_mode": 1}
    else:
        with pytest.raises(ValueError, match=r"nvls_host_mode needs NCCL 2\.32\.3"):
            rsccl.Options(nccl_config={"nvls_host_mode": 1})


def _refuse_a_key(me, source):
    options = nccl_options(encryption_psk=KEY) if source == "encryption_psk" else None
    with mock.patch.dict(os.environ, {} if options else {source: KEY}):
        for backend in ("rsccl", "cuda:rsccl"):
            with pytest.raises(ValueError, match=f"{source} asks for encryption") as raised:
                dist.new_group(backend=backend, pg_options=options)
            assert KEY not in str(raised.value)
        # The key is for CUDA tensors, which this group leaves to others.
        group = dist.new_group(backend="cpu:rsccl", pg_options=options)
    dist.all_reduce(total := torch.ones(1), group=group)
    dist.destroy_process_group(group)
    return total.item()


@pytest.mark.parametrize("source", ["encryption_psk", "TORCH_NCCL_ENCRYPTION_PSK"])
def test_a_key_for_encryption_is_never_dropped(ranks, source):
    assert ranks(2).run(_refuse_a_key, source) == [2, 2]


def _stay_lazy(me):
    group = dist.new_group(pg_options=nccl_options(lazy_init=True))
    backend_of(group).eager_connect_single_device(torch.device("cuda", 0))
    gpu = backend_of(group)._gpu()
    dist.destroy_process_group(group)
    return gpu


def test_lazy_init_leaves_a_bound_gpu_alone(ranks):
    assert ranks(2).run(_stay_lazy) == [-1, -1]


def _rendezvous_in_the_group(me):
    group = dist.new_group(pg_options=nccl_options(use_pg_for_symm_mem_rendezvous=True))
    chosen = [it.use_pg_for_symm_mem_rendezvous for it in (group, dist.group.WORLD)]
    dist.destroy_process_group(group)
    return chosen


def test_symmetric_memory_is_told_to_meet_in_the_group(ranks):
    assert ranks(2).run(_rendezvous_in_the_group) == [[True, False]] * 2


def _time_a_call(me):
    with mock.patch.dict(os.environ, TORCH_NCCL_ENABLE_TIMING="1"):
        group = dist.new_group()
    work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
    work.wait()
    assert work._get_duration() >= 0
    dist.destroy_process_group(group)


def test_the_variable_for_timing_gives_work_a_duration(ranks):
    ranks(2).run(_time_a_call)


def _ask_for_the_hook(me):
    with (
        mock.patch.dict(os.environ, TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK="1"),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        for _ in range(2):
            dist.destroy_process_group(dist.new_group())
    return ["ALLOCATOR_HOOK is not honoured" in str(each.message) for each in caught]


def test_the_allocators_hook_is_declined_by_name_once(ranks):
    assert ranks(2).run(_ask_for_the_hook) == [[True]] * 2


def pool_at(*addresses):
    segments = [{"device": 0, "address": address, "total_size": 8} for address in addresses]
    return mock.Mock(id=(0, 1), snapshot=lambda: segments)


def test_symmetric_windows_are_registered_oldest_first():
    backend = mock.Mock()
    with mock.patch.object(_native, "segments_by_age", return_value=[300, 100, 200]):
        _memory.register_mem_pool(backend, pool_at(100, 200, 300), symm=True)
    assert [call.args[1] for call in backend._register_memory.call_args_list] == [300, 100, 200]


def test_symmetric_windows_in_an_unknown_order_are_refused():
    backend = mock.Mock()
    with (
        mock.patch.object(_native, "segments_by_age", return_value=None),
        pytest.raises(RuntimeError, match="the order in which the pool grew"),
    ):
        _memory.register_mem_pool(backend, pool_at(100, 200), symm=True)
    backend._register_memory.assert_not_called()


def test_this_torch_tells_the_ages_of_segments():
    assert _native.segments_by_age((0, 12345)) == []


def _allocate_on_the_cpu(me):
    backend, cpu = backend_of(dist.group.WORLD), torch.device("cpu")
    same([backend.supports_tensor_alloc(it) for it in (cpu, torch.device("cuda"))], [False, True])
    with pytest.raises(ValueError, match="needs a CUDA device"):
        backend.allocate_tensor(4, dtype=torch.float32, device=cpu)


def test_only_cuda_tensors_are_allocated_by_the_backend(ranks):
    ranks(2).run(_allocate_on_the_cpu)
