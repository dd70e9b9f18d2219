"""The parts of `rsccl.elastic`."""
