"""Saves a sample of a real model's weights, gradients and activations, for collectives.py.

python benchmarks/ethernet/sample.py sample.pt
"""

import argparse
from collections.abc import Iterable
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = Path(__file__).parents[2] / "docs/concepts.md"


def middles(tensors: Iterable[torch.Tensor], count: int) -> torch.Tensor:
    large = [tensor.detach().flatten() for tensor in tensors if tensor.numel() >= 2 * count]
    return torch.cat([tensor[len(tensor) // 2 :][:count] for tensor in large]).bfloat16()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(TEXT.read_text(), return_tensors="pt").input_ids[:, :96]
    result = model(tokens, labels=tokens, output_hidden_states=True)
    result.loss.backward()
    sample = {
        "weights": middles(model.parameters(), 4096),
        "gradients": middles((parameter.grad for parameter in model.parameters()), 4096),
        "activations": middles(result.hidden_states, 16384),
    }
    torch.save(sample, args.output)


if __name__ == "__main__":
    main()
