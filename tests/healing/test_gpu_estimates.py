"""Time estimates for CUDA tensors."""

import pytest
import torch
import torch.distributed as dist


def _estimate(me):
    backend, times = dist.group.WORLD._get_backend(me.device), []
    dist.all_reduce(me.tensor([1.0]))
    for count in (2**10, 2**24):
        tensor = torch.ones(count, device=me.device)
        backend._start_time_estimate()
        dist.all_reduce(tensor, async_op=True).wait()
        dist.broadcast(tensor, 0)
        times.append(backend._end_time_estimate())
        assert tensor.unique().tolist() == [1]
    dist.all_reduce(total := me.tensor([1.0]))
    return *times, total.item()


@pytest.mark.gpu
def test_nccl_estimates_what_it_carries(ranks):
    """Older versions of torch do not ask for it, but the backend has the calls."""
    for small, large, total in ranks(2, "cuda", env={"RSCCL_LOCAL_TRANSPORT": "nccl"}).run(
        _estimate
    ):
        assert 0 < small < large and total == 2
