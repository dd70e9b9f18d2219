"""CPU tensors over TCP shrink without loss.

The kernel counts the bytes on each socket. An interface's count would include retransmissions,
which even a veth pair causes when it reorders packets.
"""

import pytest
import torch
import torch.distributed as dist

import rsccl
from faults.namespaces import address, limit_rate, wire
from rsccl._launcher import bytes_sent

COUNT = 1 << 17


def _gradients(rank, dtype):
    """In float32, they are those that autocast leaves."""
    values = torch.randn(COUNT, generator=torch.Generator().manual_seed(rank))
    return values.to(dtype) if dtype.itemsize == 2 else values.bfloat16().float()


def _traffic(me, mode, dtype):
    """The bytes of a reduce-scatter and of a send, as shares of their tensors'."""
    options = rsccl.Options(compression=mode)
    group, shares = me.cached(mode, lambda: dist.new_group(pg_options=options)), []
    mine, theirs = _gradients(me.rank, dtype), _gradients(1 - me.rank, dtype)
    right = (mine.float() + theirs.float()).to(dtype).chunk(2)[me.rank]

    def reduce_scatter(output):
        dist.reduce_scatter_tensor(output, mine, group=group)

    def swap(output):
        for work in [dist.isend(mine, 1 - me.rank, group), dist.irecv(output, 1 - me.rank, group)]:
            work.wait()

    dist.barrier(group)
    for call, expected in [(reduce_scatter, right), (swap, theirs)]:
        before = bytes_sent()
        call(output := torch.empty_like(expected))
        dist.barrier(group)
        shares.append((bytes_sent() - before) / expected.nbytes)
        assert torch.equal(output.view(torch.uint8), expected.view(torch.uint8))
    return shares


def _join(me):
    store = dist.TCPStore(address(0, 4), 29500, is_master=me.rank == 0, wait_for_workers=False)
    me.init(store=store, rank=me.rank, world_size=me.size)


def test_fewer_bytes_cross_the_wire_and_the_bits_are_the_same(launch):
    hosts = launch(2, backend=None)
    wire(hosts)
    hosts.run(_join)
    for mode, dtype, share in [
        ("off", torch.bfloat16, 1),
        ("lossless", torch.bfloat16, 0.71),
        ("lossless", torch.float16, 0.9),
        ("lossless", torch.float32, 0.36),
    ]:
        for shares in hosts.run(_traffic, mode, dtype):
            assert shares == pytest.approx([share] * 2, abs=0.03), (mode, dtype)
    hosts.run(limit_rate, "20mbit")
    # It takes some traffic to learn that the link is slow.
    turns = (max(map(max, hosts.run(_traffic, "auto", torch.float32))) for _ in range(12))
    assert any(share < 0.5 for share in turns)
