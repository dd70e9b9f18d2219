"""A trainer sends its weights to serving processes, which have a default group of their own.

    python examples/send_weights.py --servers 2

The two sides share only a unique id, and call NCCL's C functions in rsccl's library, as vLLM and
SGLang do. It needs a GPU; with fewer GPUs than processes, they share.
"""

import argparse
import ctypes
import sys
import tempfile
from ctypes import byref, c_char_p, c_size_t, c_void_p

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.nn.functional import mse_loss

import rsccl.nccl

# With its real type, a tensor can be compressed on the way.
NCCL_TYPES = {torch.int64: 4, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


class WeightChannel:
    """A communicator in which the trainer is rank 0, and each server follows."""

    def __init__(self, rank, size, mailbox):
        self.library = ctypes.CDLL(rsccl.nccl.library_path())
        self.library.ncclGetLastError.restype = c_char_p
        self.comm, unique_id = c_void_p(), UniqueId()
        if rank == 0:
            self.call("ncclGetUniqueId", byref(unique_id))
            for _ in range(size - 1):
                mailbox.put(bytes(unique_id))
        else:
            unique_id = UniqueId.from_buffer_copy(mailbox.get())
        self.call("ncclCommInitRank", byref(self.comm), size, unique_id, rank)

    def call(self, function, *arguments):
        if getattr(self.library, function)(*arguments) != 0:
            raise RuntimeError(self.library.ncclGetLastError(self.comm).decode())

    def share(self, model):
        """Gives every server the trainer's weights, in order on the current stream."""
        stream = torch.cuda.current_stream()
        for tensor in model.state_dict().values():
            data = c_void_p(tensor.data_ptr()), c_size_t(tensor.numel()), NCCL_TYPES[tensor.dtype]
            self.call("ncclBcast", *data, 0, self.comm, c_void_p(stream.cuda_stream))
        # A stream that waits for a dead rank never ends, so ask instead of synchronizing.
        state = ctypes.c_int()
        while not stream.query():
            self.call("ncclCommGetAsyncError", self.comm, byref(state))
            if state.value != 0:
                reason = self.library.ncclGetLastError(self.comm).decode()
                self.call("ncclCommAbort", self.comm)
                raise RuntimeError(reason)

    def close(self):
        self.call("ncclCommDestroy", self.comm)


def make_model():
    layers = torch.nn.Linear(8, 256), torch.nn.GELU(), torch.nn.Linear(256, 8)
    return torch.nn.Sequential(*layers).cuda()


def loss_on_new_data(model):
    inputs = torch.randn(512, 8, device="cuda")
    return mse_loss(model(inputs), inputs.sin())


def train(channel, rounds):
    model = make_model()
    for _ in range(rounds):
        channel.share(model)
        for _ in range(50):
            model.zero_grad()
            loss_on_new_data(model).backward()
            for weight in model.parameters():
                weight.data -= 0.2 * weight.grad


@torch.no_grad()
def serve(channel, rounds):
    model = make_model()
    for version in range(rounds):
        channel.share(model)
        loss = loss_on_new_data(model)
        dist.all_reduce(loss, dist.ReduceOp.AVG)
        if dist.get_rank() == 0:
            print(f"version {version}: loss {loss:.4f} on {dist.get_world_size()} servers")


def run(rank, args, mailbox, folder):
    torch.cuda.set_device(rank % torch.cuda.device_count())
    if rank > 0:
        place = {"rank": rank - 1, "world_size": args.servers}
        dist.init_process_group("rsccl", init_method=f"file://{folder}/servers", **place)
    channel = WeightChannel(rank, 1 + args.servers, mailbox)
    (serve if rank > 0 else train)(channel, args.rounds)
    channel.close()
    if rank > 0:
        dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--servers", type=int, default=2, choices=range(1, 8))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if torch.cuda.device_count() == 0:
        sys.exit("this example needs a GPU")
    # A real trainer sends the id in a request to the server.
    mailbox = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (args, mailbox, folder), 1 + args.servers)


if __name__ == "__main__":
    main()
