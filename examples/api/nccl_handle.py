"""Calls NCCL through ctypes, on the communicator of an rsccl group.

torchrun --nproc-per-node 2 examples/api/nccl_handle.py
"""

import ctypes
import os

import torch
import torch.distributed as dist

import rsccl

NCCL_FLOAT32, NCCL_SUM = 7, 0

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("rsccl")
handle = rsccl.nccl.handle()

x = torch.ones(1024, device="cuda")
data, count = ctypes.c_void_p(x.data_ptr()), ctypes.c_size_t(x.numel())
comm, stream = ctypes.c_void_p(handle.ptr), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
nccl = ctypes.CDLL("libnccl.so.2")
status = nccl.ncclAllReduce(data, data, count, NCCL_FLOAT32, NCCL_SUM, comm, stream)
assert status == 0 and (x == handle.size).all()
print(f"{handle} summed to {x[0].item()}")
dist.destroy_process_group()
