"""RSCCL_REPLACE, and the paths in torch that depend on a backend's name."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d as c10d
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

from harness.checks import counting, same


def _describe(me, name):
    """What a program can see of a default group and a subgroup, and whether rsccl served them."""
    dist.init_process_group(name)
    seen, layer = [], nn.Linear(1, 1, device=me.device)
    with counting() as counts:
        for group in (dist.group.WORLD, dist.new_group()):
            dist.all_reduce(tensor := me.tensor([1]), group=group)
            dist.all_gather_object(everyone := [None] * me.size, me.rank, group)
            dist.barrier(group)
            same([tensor, everyone], [[2], [0, 1]])
            nn.parallel.DistributedDataParallel(layer, process_group=group)
            seen += [
                dist.get_backend(group),
                dist.get_backend_config(group),
                group._get_sequence_number_for_group() > 0,
                sorted(map(str, group._device_types)),
                c10d._get_object_coll_device(group),
                group._get_backend(me.device).options._timeout,
            ]
    dist.destroy_process_group()
    return seen, bool(counts)


@pytest.mark.parametrize(
    ("device", "name"),
    [
        ("cpu", "gloo"),
        ("cpu", "cpu:gloo"),
        ("cpu", None),
        pytest.param("cuda", "nccl", marks=pytest.mark.gpu),
        pytest.param("cuda", "cpu:gloo,cuda:nccl", marks=pytest.mark.gpu),
    ],
)
def test_a_served_name_looks_like_the_real_one(ranks, device, name):
    expected, served = ranks(2, device, None).run(_describe, name)[0]
    assert not served
    replacing = ranks(2, device, None, env={"RSCCL_REPLACE": "nccl,gloo"})
    assert replacing.run(_describe, name)[0] == (expected, True)


def test_only_the_listed_names_are_served(ranks):
    only_nccl = ranks(2, backend=None, env={"RSCCL_REPLACE": "nccl"})
    assert [served for _, served in only_nccl.run(_describe, "gloo")] == [False, False]


def _use_nccl_on_the_cpu(me):
    dist.init_process_group("nccl")
    with pytest.raises(RuntimeError, match=r"No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    return dist.group.WORLD._get_backend(torch.device("cuda")).options._timeout


def test_nccl_keeps_its_devices_and_its_timeout(ranks):
    if not dist.is_nccl_available():
        pytest.skip("this torch has no nccl")
    timeouts = ranks(2, backend=None, env={"RSCCL_REPLACE": "nccl"}).run(_use_nccl_on_the_cpu)
    assert timeouts == [dist.constants.default_pg_nccl_timeout] * 2


def test_it_says_once_that_it_is_on(launch):
    started = launch(2, backend=None, env={"RSCCL_REPLACE": "gloo"})
    started.run(_describe, "gloo")
    assert (started.output(0) + started.output(1)).count("RSCCL_REPLACE") == 1


def _init_with_a_bad_setting(me):
    with pytest.raises(ValueError, match="RSCCL_REPLACE=glue is not valid"):
        dist.init_process_group("gloo")


def test_an_unknown_name_is_refused(launch):
    launch(1, backend=None, env={"RSCCL_REPLACE": "glue"}).run(_init_with_a_bad_setting)


def _broadcast_state_dict(me):
    torch.manual_seed(me.rank)
    model = nn.Linear(2, 2, device=me.device)
    state = {name: torch.ones_like(p).cpu() for name, p in model.named_parameters()}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, state if me.rank == 0 else {}, options=options)
    return model.weight.device.type, model.weight.sum().item()


def test_a_broadcast_state_dict_stays_on_the_models_device(ranks, device):
    assert ranks(2, device).run(_broadcast_state_dict) == [(device, 4)] * 2
