"""Trains a small byte-level transformer with DistributedDataParallel.

    torchrun --standalone --nproc-per-node 2 examples/train_ddp.py

It learns Python's language reference, which ships with Python, or the file that --text names.
Only the name passed to `init_process_group` and the hook of --quantize are specific to rsccl.
"""

import argparse
import os
import socket
import time
from pathlib import Path

import torch
import torch.distributed as dist

# Left to DDP, this import would hold the default group for good, and gloo can then abort at exit.
import torch.distributed.nn
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

CONTEXT = 64
WIDTH = 96
HEADS = 4
LAYERS = 2
BYTE_VALUES = 256


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(BYTE_VALUES, WIDTH)
        self.position = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTE_VALUES))

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens) + self.position[: tokens.shape[1]]))


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="rsccl", help="rsccl (the default), nccl or gloo")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    parser.add_argument("--text", type=Path, help="a file to learn")
    parser.add_argument("--steps", type=positive, default=300)
    parser.add_argument("--batch", type=positive, default=16, help="sequences for each rank")
    parser.add_argument("--quantize", choices=["fp8", "int8", "int4"], help="compress gradients")
    args = parser.parse_args(argv)
    if "RANK" not in os.environ:
        parser.error(f"start it with: torchrun --standalone --nproc-per-node 2 {__file__}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch sees none")
    try:
        args.text = args.text.read_bytes() if args.text else python_reference()
    except OSError as error:
        parser.error(str(error))
    if len(args.text) <= CONTEXT:
        parser.error(f"the text must be longer than {CONTEXT} bytes")
    return args


def python_reference():
    from pydoc_data.topics import topics

    return " ".join(" ".join(topics.values()).split()).encode()


def take_device(kind):
    if kind == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if int(os.environ["LOCAL_WORLD_SIZE"]) > gpus:
        # NCCL lets ranks share a GPU only if they seem to be on different hosts.
        os.environ.setdefault("RSCCL_HOST_ID", socket.gethostname())
        os.environ.setdefault("NCCL_HOSTID", f"rank{os.environ['RANK']}")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
    torch.cuda.set_device(device)
    return device


def train(model, text, args):
    """Returns each step's loss, averaged over the ranks."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    sampler = torch.Generator().manual_seed(dist.get_rank())
    windows = text.unfold(0, CONTEXT + 1, 1)
    losses, start = [], time.perf_counter()
    for step in range(1, args.steps + 1):
        batch = windows[torch.randint(len(windows), (args.batch,), generator=sampler)].long()
        loss = cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        total = loss.detach()
        dist.all_reduce(total)
        losses.append(total.item() / dist.get_world_size())
        if step in (1, args.steps) or step % 25 == 0:
            tokens = step * args.batch * CONTEXT * dist.get_world_size()
            speed = tokens / (time.perf_counter() - start)
            say(f"step {step:>4}/{args.steps}  loss {losses[-1]:.4f}  {speed:>9,.0f} tokens/s")
    return losses


@torch.no_grad()
def continue_text(model, prompt, length=160):
    tokens = prompt.long()
    for _ in range(length):
        likelihood = (model(tokens[None, -CONTEXT:])[0, -1] / 0.6).softmax(-1)
        tokens = torch.cat([tokens, torch.multinomial(likelihood, 1)])
    return bytes(tokens.tolist()).decode(errors="replace")


def say(line):
    if dist.get_rank() == 0:
        print(line, flush=True)


def main(argv=None):
    args = parse_arguments(argv)
    device = take_device(args.device)
    dist.init_process_group(args.backend)

    # The ranks start from different weights: DDP broadcasts rank 0's.
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(Transformer().to(device))
    if args.quantize:
        from rsccl.hooks import quantize_ddp

        quantize_ddp(model, args.quantize)
    text = torch.frombuffer(bytearray(args.text), dtype=torch.uint8).to(device)
    weights = sum(parameter.numel() for parameter in model.parameters())
    say(
        f"{weights:,} weights, {len(text):,} bytes of text, "
        f"{dist.get_world_size()} {device.type} ranks, backend {args.backend}"
    )
    losses = train(model, text, args)
    if dist.get_rank() == 0:
        say(f"sample: {continue_text(model.module, text[:16])!r}")
    del model  # It holds the group, and gloo can hang if that outlives the next line.
    dist.destroy_process_group()
    return losses


if __name__ == "__main__":
    main()
