"""The time of a transformer's training step between hosts, on rsccl and on nccl.

    python benchmarks/ethernet/steps.py --gbit 10 --mps

The model has the shape of a SmolLM2 and starts from random weights. DDP runs under autocast, and
FSDP2 in bfloat16. A digest of the losses shows which teams get the same bits.
"""

import argparse
import hashlib
import statistics
import time
from collections.abc import Callable

import teams
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

from rsccl._launcher import bytes_sent

TEAMS = [
    "rsccl",
    "rsccl,RSCCL_COMPRESSION=off",
    "nccl",
    "nccl,NCCL_SOCKET_NTHREADS=2,NCCL_NSOCKS_PERTHREAD=2",
]
VOCABULARY = 49152
# The width, the MLP's width, the layers, the heads, and the heads of keys and values.
SHAPES = {"135M": (576, 1536, 30, 9, 3), "360M": (960, 2560, 32, 15, 5)}
STYLES = ("DDP", "FSDP2")
WARM_UP_STEPS = 2
trainers: dict[str, Callable[[], torch.Tensor]] = {}


def trainer(style: str, args: argparse.Namespace) -> Callable[[], torch.Tensor]:
    torch.manual_seed(0)
    width, mlp_width, layers, heads, key_heads = SHAPES[args.model]
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=mlp_width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device("cuda"):
        model = LlamaForCausalLM(config)
    if style == "DDP":
        model = DistributedDataParallel(model)
    else:
        for module in (*model.model.layers, model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    random = torch.Generator("cuda").manual_seed(dist.get_rank())

    def step() -> torch.Tensor:
        size = (args.batch, args.length)
        tokens = torch.randint(VOCABULARY, size, generator=random, device="cuda")
        # The other kernels for attention give different bits from run to run.
        with sdpa_kernel(SDPBackend.MATH), torch.autocast("cuda", torch.bfloat16, style == "DDP"):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def prepare(args: argparse.Namespace) -> None:
    for style in STYLES:
        trainers[style] = trainer(style, args)
        train(style, WARM_UP_STEPS)


def train(style: str, steps: int) -> tuple[list[float], float, list[float]]:
    """The seconds of each step, the bytes sent in one, and the losses."""
    sent, seconds, losses = bytes_sent(), [], []
    for _ in range(steps):
        start = time.perf_counter()
        losses.append(trainers[style]().item())
        seconds.append(time.perf_counter() - start)
    return seconds, (bytes_sent() - sent) / steps, losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    teams.add_arguments(parser, TEAMS)
    parser.add_argument("--model", choices=SHAPES, default="360M", help="default: 360M")
    for name, default in {"batch": 4, "length": 256, "steps": 9}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args()
    teams.hold_to_rate(args)
    with teams.started(args, prepare) as everyone:
        for style in STYLES:
            for number, team in enumerate(everyone):
                seconds, sent, losses = zip(*team.run(train, style, args.steps), strict=True)
                digest = hashlib.sha256(repr(losses).encode()).hexdigest()[:8]
                median, slowest = max(map(statistics.median, seconds)), max(map(max, seconds))
                times = f"{median * 1e3:7.1f} ms (slowest {slowest * 1e3:.0f})"
                figures = f"{times} {max(sent) / 1e6:6.0f} MB sent a rank"
                print(
                    f"{style:6}{number}: {figures}, loss {losses[0][-1]:.6f}, digest {digest}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
