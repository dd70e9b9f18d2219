"""One random call: its data, how that lies in memory, and the right answer, worked out locally.

Every rank can compute every other rank's input, so the reference needs no communication.
"""

import functools
import random

import torch
import torch.distributed as dist

INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
EXACT = [*INTEGERS, torch.bool]
# Quantized tensors are not plain memory, so they cannot be made as views.
EVERY_DTYPE = sorted(
    {d for d in vars(torch).values() if isinstance(d, torch.dtype) and ".q" not in str(d)}, key=str
)
REDUCTIONS = {
    "SUM": (torch.add, EXACT + FLOATS + FP8 + COMPLEX),
    "AVG": (torch.add, INTEGERS + FLOATS + FP8 + COMPLEX),
    "PREMUL_SUM": (torch.add, FLOATS + FP8 + COMPLEX),
    "PRODUCT": (torch.mul, EXACT + FLOATS + FP8),
    "MIN": (torch.minimum, EXACT + FLOATS + FP8),
    "MAX": (torch.maximum, EXACT + FLOATS + FP8),
    "BAND": (torch.bitwise_and, EXACT),
    "BOR": (torch.bitwise_or, EXACT),
    "BXOR": (torch.bitwise_xor, EXACT),
}
# Types of each width that torch can copy and compare bit for bit.
CARRIERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
FILLER = 0x55


def bits(tensor):
    return tensor.view(CARRIERS[tensor.dtype.itemsize])


def widen(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


class Trial:
    def __init__(self, me, seed, reduces):
        self.rank, self.size, self._device, self._seed = me.rank, me.size, me.device, seed
        self.choice = random.Random(seed)
        """Draws what all ranks must agree on."""
        self._layout = random.Random(f"{seed} {me.rank}")
        self._checks = []
        self.root = self.choice.randrange(me.size)
        self.async_op = self.choice.random() < 0.5
        self.reduction = self.choice.choice(list(REDUCTIONS)) if reduces else None
        self.dtype = self.choice.choice(REDUCTIONS[self.reduction][1] if reduces else EVERY_DTYPE)
        scales = [-1.0, 1.0] if self.dtype in FP8 else [-1.0, 0.5, 2.0]
        self._factors = self.choice.choices(scales, k=me.size)
        self._row = self.choice.choices([1, 2, 3, 5], k=self.choice.randrange(4))

    def __str__(self):
        return f"seed {self._seed}: {self.reduction or 'moving'} {self.dtype}, root {self.root}"

    def shape(self):
        """Now and then empty, or large enough to leave the paths for small messages."""
        most = self.choice.choices([0, 4, 100, 3000, 150_000], [1, 8, 6, 4, 1])[0]
        most //= torch.Size(self._row).numel() if most > 100 else 1
        return (self.choice.randint(min(most, 1), most), *self._row)

    def shapes(self, count):
        return [self.shape() for _ in range(count)] if self.coin() else [self.shape()] * count

    def coin(self):
        return self.choice.random() < 0.5

    @property
    def op(self):
        if self.reduction != "PREMUL_SUM":
            return getattr(dist.ReduceOp, self.reduction)
        factor = self._factors[self.rank]
        if self.dtype in FLOATS and self._layout.random() < 0.5:
            factor = torch.tensor([factor], dtype=self.dtype, device=self._device)
        return dist._make_nccl_premul_sum(factor)

    def values(self, shape, *key):
        """The data that `key` names. Reductions of it are exact in any order, AVG aside."""
        generator = torch.Generator().manual_seed(hash((self._seed, *key)))
        count = torch.Size(shape).numel()
        draw = functools.partial(torch.randint, generator=generator)
        if self.dtype == torch.bool:
            return draw(2, shape).bool()
        if self.dtype == torch.complex128 or (self.dtype in COMPLEX and self.reduction):
            return torch.view_as_complex(draw(-3, 4, (*shape, 2)).double()).to(self.dtype)
        if self.reduction is None or (self.dtype in INTEGERS and self.reduction != "AVG"):
            raw = draw(-(2**63), 2**63 - 1, (count,)).to(CARRIERS[self.dtype.itemsize])
            return raw.view(shape).view(self.dtype)
        if self.reduction == "PRODUCT":
            return torch.tensor([-2, -1, 0.5, 1, 2])[draw(5, shape)].to(self.dtype)
        largest = 1 if self.dtype in FP8 else 20
        return draw(-largest if self.dtype.is_signed else 0, largest + 1, shape).to(self.dtype)

    def reduced(self, shape, *key):
        """The reduction of `values(shape, rank, *key)` over the ranks."""
        parts = [self.values(shape, rank, *key) for rank in range(self.size)]
        combine = REDUCTIONS[self.reduction][0]
        if self.dtype == torch.bool:
            return functools.reduce(combine, parts)
        if self.dtype in INTEGERS:
            # int64 holds every type's values, except that uint64's order needs its top bit flipped.
            ordered = self.dtype == torch.uint64 and self.reduction in ("MIN", "MAX")
            flip = -(2**63) if ordered else 0
            total = functools.reduce(combine, [part.long() ^ flip for part in parts]) ^ flip
            if self.reduction == "AVG":
                total = total.div(self.size, rounding_mode="trunc")
            return total.to(self.dtype)
        factors = self._factors if self.reduction == "PREMUL_SUM" else [1] * self.size
        scaled = [widen(part) * factor for part, factor in zip(parts, factors, strict=True)]
        total = functools.reduce(combine, scaled)
        return (total / self.size if self.reduction == "AVG" else total).to(self.dtype)

    def tensor(self, before=None, after=None):
        """A view with random strides that holds `before`, and must hold `after` in the end.

        Without `after` it must not change. The memory between and around its elements never may.
        """
        after = before if after is None else after
        shape, strides, span = after.shape, [0] * after.dim(), 1
        order = list(reversed(range(after.dim())))
        plain = self._layout.random() < 0.5
        if not plain:
            self._layout.shuffle(order)
        for dim in order:
            strides[dim] = span * (1 if plain else self._layout.choice([1, 1, 2]))
            span = strides[dim] * max(shape[dim], 1)
        place = (shape, strides, self._layout.randrange(4))
        memory = torch.full((span + 8,), FILLER, dtype=CARRIERS[self.dtype.itemsize])
        if before is not None:
            memory.as_strided(*place).copy_(bits(before))
        memory = memory.to(self._device)
        self._checks.append((memory, place, after))
        return memory.as_strided(*place).view(self.dtype)

    def check(self):
        for memory, place, expected in self._checks:
            memory = memory.to("cpu", copy=True)
            view = memory.as_strided(*place)
            if self.reduction is None or self.dtype in EXACT:
                torch.testing.assert_close(view, bits(expected), rtol=0, atol=0)
            else:
                actual = widen(view.view(self.dtype))
                torch.testing.assert_close(actual, widen(expected), **self._tolerance())
            view.fill_(FILLER)
            assert (memory == FILLER).all(), f"memory outside the view {place} was written"

    def _tolerance(self):
        if self.reduction != "AVG":
            return {"rtol": 0, "atol": 0}
        epsilon = torch.finfo(self.dtype).eps
        if self._device.type == "cpu":
            return {"rtol": epsilon, "atol": 0}
        # NCCL divides each input first, and rounds at every step.
        return {"rtol": 0, "atol": 2 * epsilon * (1 if self.dtype in FP8 else 30)}
