"""Inputs that other backends get wrong. tests/properties covers each kind at random."""

import functools
import itertools
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from harness.checks import same

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def _reduced(tensor, op=ReduceOp.SUM):
    dist.all_reduce(tensor, op)
    return tensor


def a_strided_view_is_reduced_and_its_gaps_are_kept(me):
    whole = me.tensor([1.0, 2, 3, 4, 5, 6])
    dist.all_reduce(whole[::2])
    same(whole, [2, 2, 6, 4, 10, 6])


def ranks_may_lay_a_tensor_out_differently(me):
    logical = torch.arange(24.0, device=me.device).view(1, 2, 3, 4)
    transposed = logical.mT.contiguous().mT
    for other in (transposed, logical.contiguous(memory_format=torch.channels_last)):
        same(_reduced(other if me.rank else logical.clone()), 2 * logical)


def an_output_that_overlaps_itself_is_refused(me):
    def overlapping():
        yield me.tensor([1.0]).expand(4)
        yield me.tensor([1.0, 1, 1]).as_strided((2, 2), (1, 1))

    for output in overlapping():
        fine = torch.ones_like(output, memory_format=torch.contiguous_format)
        for call in (
            functools.partial(dist.all_reduce, output),
            functools.partial(dist.all_gather, [fine.clone(), output], fine),
            functools.partial(dist.reduce_scatter, output, [fine, fine]),
            functools.partial(dist.all_to_all_single, output, fine),
            functools.partial(dist.irecv, output, 1 - me.rank),
        ):
            with pytest.raises((RuntimeError, ValueError), match=r"overlap|more than one element"):
                call()
    same(_reduced(me.tensor([1])), [2])


def an_input_that_overlaps_itself_is_fine(me):
    output = me.tensor([9] * 6)
    dist.all_gather_into_tensor(output, me.tensor([me.rank]).expand(3))
    same(output, [0, 0, 0, 1, 1, 1])


def lazily_conjugated_and_negated_inputs_give_the_logical_result(me):
    """Outputs cannot be tested: torch's dispatcher hands every backend a copy of such a view."""
    value = me.tensor([1 + 2j, 3 + 4j])
    dist.reduce_scatter_tensor(part := me.tensor([0.0]), value.conj().imag)
    same(part, [[-4], [-8]][me.rank])
    dist.group.WORLD._allgather_base(whole := me.tensor([0j] * 4), value.conj()).wait()
    same(whole, [1 - 2j, 3 - 4j] * 2)


def inputs_may_be_part_of_outputs(me):
    whole = me.tensor([0, 0, 0, 0])
    own = whole.chunk(2)[me.rank].fill_(me.rank + 1)
    dist.all_gather_into_tensor(whole, own)
    same(whole, [1, 1, 2, 2])
    dist.reduce_scatter_tensor(own, whole)
    same(own, [2 * me.rank + 2] * 2)

    whole = me.tensor([0, 1, 2, 3]) + 10 * me.rank
    dist.all_to_all_single(whole, whole)
    same(whole, [[0, 1, 10, 11], [2, 3, 12, 13]][me.rank])
    whole = me.tensor([0, 1, 2, 3]) + 10 * me.rank
    dist.all_gather_into_tensor(whole, whole[1:3])
    same(whole, [1, 2, 11, 12])


def bool_sum_is_or_and_stays_zero_or_one(me):
    total = _reduced(me.tensor([True, bool(me.rank), False]))
    same(total.view(torch.uint8), [1, 1, 0])


def any_type_is_broadcast(me):
    for dtype in (torch.int16, torch.uint32, torch.float8_e4m3fn, torch.complex64):
        data = torch.arange(200, 216, dtype=torch.uint8, device=me.device)
        tensor = data * me.rank
        dist.broadcast(tensor.view(dtype), 1)
        same(tensor, data)


def an_average_does_not_overflow(me):
    same(_reduced(me.tensor([60000], torch.float16), ReduceOp.AVG), [60000])


def an_integer_average_rounds_toward_zero(me):
    same(_reduced(me.tensor([3 + me.rank, -3 - me.rank]), ReduceOp.AVG), [3, -3])


def bitwise_operations_work(me):
    for op, expected in ((ReduceOp.BAND, 0b1000), (ReduceOp.BOR, 0b1110), (ReduceOp.BXOR, 0b0110)):
        same(_reduced(me.tensor([[0b1100], [0b1010]][me.rank], torch.int32), op), [expected])


def premul_sum_takes_a_scalar_or_a_tensor(me):
    for factor in (0.25, me.tensor([0.25], torch.bfloat16), me.tensor([0.25])):
        op = dist._make_nccl_premul_sum(factor)
        same(_reduced(me.tensor([4, 8 * me.rank], torch.bfloat16), op), [2, 2])


def all_gather_takes_uneven_parts(me):
    parts = [me.tensor([0, 0]), me.tensor([0, 0, 0])]
    dist.all_gather(parts, me.tensor([[1, 2], [3, 4, 5]][me.rank]))
    same(parts, [[1, 2], [3, 4, 5]])


def reduce_leaves_other_ranks_alone(me):
    tensor = me.tensor([1.0, 2.0])
    dist.reduce(tensor, 0)
    same(tensor, [[2, 4], [1, 2]][me.rank])


def parameters_and_inference_tensors_are_written(me):
    for step, asynchronous in itertools.product((1, 2), (False, True)):
        with torch.inference_mode():
            frozen = me.tensor([1.0] * 4)[::step]
        for tensor in (frozen, me.tensor([1.0] * 4).requires_grad_()[::step]):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                work = dist.all_reduce(tensor, async_op=asynchronous)
            if work:
                work.wait()
            same(tensor.detach(), [2] * (4 // step))


def counts_are_64_bit(me):
    tensor = torch.ones(2**32 + 3, dtype=torch.uint8, device=me.device)
    tensor[-2:] += me.tensor([10, 20], torch.uint8)
    dist.all_reduce(tensor)
    same(tensor[-2:], [22, 42])
    same(list(tensor[:-2].aminmax()), [2, 2])
    del tensor
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    "case",
    [
        a_strided_view_is_reduced_and_its_gaps_are_kept,
        ranks_may_lay_a_tensor_out_differently,
        an_output_that_overlaps_itself_is_refused,
        an_input_that_overlaps_itself_is_fine,
        lazily_conjugated_and_negated_inputs_give_the_logical_result,
        inputs_may_be_part_of_outputs,
        bool_sum_is_or_and_stays_zero_or_one,
        any_type_is_broadcast,
        an_average_does_not_overflow,
        an_integer_average_rounds_toward_zero,
        bitwise_operations_work,
        premul_sum_takes_a_scalar_or_a_tensor,
        all_gather_takes_uneven_parts,
        reduce_leaves_other_ranks_alone,
        parameters_and_inference_tensors_are_written,
        counts_are_64_bit,
    ],
)
def test_on_two_ranks(ranks, device, case):
    ranks(2, device).run(case)


def _each_way_to_reduce(me, tensor, op=ReduceOp.SUM):
    """The results of all_reduce, of reduce_scatter gathered again, and of reduce broadcast."""
    part, gathered, rooted = tensor.chunk(me.size)[0].clone(), tensor.clone(), tensor.clone()
    dist.reduce_scatter_tensor(part, tensor, op)
    dist.all_gather_into_tensor(gathered, part)
    dist.reduce(rooted, 1, op)
    dist.broadcast(rooted, 1)
    return [_reduced(tensor.clone(), op), gathered, rooted]


def narrow_floats_round_once(me):
    for dtype, large in ((torch.bfloat16, 256), (torch.float16, 2048), (torch.float8_e4m3fn, 16)):
        for count, holder in itertools.product((3, 300_000), range(me.size)):
            tensor = torch.full((count,), large if me.rank == holder else 1.0).to(dtype)
            for total in _each_way_to_reduce(me, tensor):
                same(total.float(), torch.full((count,), large + 2.0))


def the_bits_do_not_depend_on_how_a_tensor_is_cut(me):
    tensor = torch.randn(600_000, generator=torch.Generator().manual_seed(me.rank))
    pieces = [_reduced(piece.clone()) for piece in tensor.tensor_split([7, 5000])]
    same(_each_way_to_reduce(me, tensor), [torch.cat(pieces)] * 3)


def special_values_reduce_as_torch_reduces_them(me):
    special = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0]
    operators = {"SUM": torch.add, "PRODUCT": torch.mul, "MIN": torch.minimum, "MAX": torch.maximum}
    for dtype, (name, operator) in itertools.product(FLOATS, operators.items()):
        subnormal = torch.finfo(dtype).smallest_normal / 4
        values = torch.tensor(special if name == "PRODUCT" else [*special, subnormal], dtype=dtype)
        inputs = torch.cartesian_prod(*[values] * me.size).repeat(me.size, 1).T.contiguous()
        expected = functools.reduce(operator, inputs)
        for total in _each_way_to_reduce(me, inputs[me.rank], getattr(ReduceOp, name)):
            same(total, expected)
            if name in ("SUM", "PRODUCT"):
                same(total[total == 0].signbit(), expected[total == 0].signbit())


def an_integer_average_does_not_overflow(me):
    for dtype in (torch.int8, torch.uint8, torch.int32, torch.int64):
        extremes = [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
        same(_reduced(me.tensor(extremes, dtype), ReduceOp.AVG), extremes)


@pytest.mark.parametrize(
    "case",
    [
        narrow_floats_round_once,
        the_bits_do_not_depend_on_how_a_tensor_is_cut,
        special_values_reduce_as_torch_reduces_them,
        an_integer_average_does_not_overflow,
    ],
)
def test_where_rsccl_does_the_arithmetic(ranks, case):
    ranks(3).run(case)
