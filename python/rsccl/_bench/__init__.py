"""`rsccl bench`: times operations on several backends in turn, within one set of processes."""

from rsccl._bench.arguments import add_arguments
from rsccl._bench.launch import run

__all__ = ["add_arguments", "run"]
