"""Assertions for use on ranks, where pytest does not explain a failed `assert`."""

import contextlib

import torch

import rsccl


def same(actual, expected):
    """Exact equality, on any devices. NaN equals NaN, and `expected` may be plain numbers."""
    if isinstance(actual, list | tuple):
        assert len(actual) == len(expected), f"{actual} is not {expected}"
        for pair in zip(actual, expected, strict=True):
            same(*pair)
    elif isinstance(actual, torch.Tensor):
        if not isinstance(expected, torch.Tensor):
            expected = torch.tensor(expected, dtype=actual.dtype)
        torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)
    else:
        assert actual == expected, f"{actual!r} is not {expected!r}"


@contextlib.contextmanager
def counting():
    """Yields a dict that afterwards holds how often rsccl ran each operation in the block."""
    before, counts = rsccl.operation_counts(), {}
    yield counts
    for name, count in rsccl.operation_counts().items():
        if count > before.get(name, 0):
            counts[name] = count - before.get(name, 0)
