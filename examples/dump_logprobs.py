"""Dumps a pair of logprobs from a small public model, for `parity logprobs`. Needs `pip install transformers`.

    python examples/dump_logprobs.py healthy.npz --dtype bfloat16
    python examples/dump_logprobs.py top_p.npz --top-p 0.95

The sampler decodes token by token with a cache, and the trainer scores the finished sequences in one pass, as in
RL. Every option after `--dtype` puts in a known fault. In your own trainer, only the last statement is needed.
"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

if TYPE_CHECKING:
    from jaxtyping import Float, Int

PROMPTS = (
    "How many minutes are there in three and a half hours? Show the steps.",
    "Write a Python function that reverses the words of a sentence.",
    "Tell a short story about a lighthouse keeper.",
    "Why does ice float on water?",
    "Give three tips for a first job interview.",
    "Describe a market in a harbour town at dawn.",
    "A train covers 150 km in 2 hours. How fast does it go?",
    "Compare lists and tuples in Python.",
)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", help="the .npz file to write")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64, help="the most that a row may generate")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--temperature", type=float, default=1.0, help="the sampler's")
    parser.add_argument("--trainer-temperature", type=float, default=1.0)
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--min-p", type=float, default=0.0)
    parser.add_argument("--repetition-penalty", type=float, default=1.0)
    parser.add_argument("--raw", action="store_true", help="report the sampler's logprobs from before its settings")
    parser.add_argument(
        "--shift", type=int, default=0, help="positions by which the trainer is late; negative is early"
    )
    parser.add_argument("--stale", type=float, default=0.0, help="relative noise on the trainer's weights")
    return parser.parse_args()


def teacher_force(
    model: PreTrainedModel, ids: Int[torch.Tensor, "batch seq"], attention: Int[torch.Tensor, "batch seq"], length: int
) -> Float[torch.Tensor, "batch length vocab"]:
    """Return the logits that predict each of the last `length` tokens."""
    positions = (attention.cumsum(1) - 1).clamp(min=0)
    output = model(ids, attention_mask=attention, position_ids=positions, logits_to_keep=length + 1)
    return output.logits[:, :-1].float()


def pick(
    logits: Float[torch.Tensor, "batch length vocab"], tokens: Int[torch.Tensor, "batch length"]
) -> Float[torch.Tensor, "batch length"]:
    return logits.gather(-1, tokens[..., None])[..., 0] - logits.logsumexp(-1)


@torch.no_grad()
def main() -> None:
    args = parse_args()
    torch.manual_seed(args.seed)
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype)).eval()
    chats = [[{"role": "user", "content": PROMPTS[(args.seed + row) % len(PROMPTS)]}] for row in range(args.rows)]
    prompt = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )

    sampled = model.generate(
        **prompt,
        max_new_tokens=args.tokens,
        do_sample=True,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        min_p=args.min_p or None,
        repetition_penalty=args.repetition_penalty,
        output_scores=True,  # the logits that were sampled from: penalised, tempered and truncated
        output_logits=True,  # the raw ones
        return_dict_in_generate=True,
    )
    tokens = sampled.sequences[:, prompt["input_ids"].shape[1] :]
    ends = tokens == tokenizer.eos_token_id
    mask = ends.cumsum(1) - ends.long() == 0
    sampler = pick(torch.stack(sampled.logits if args.raw else sampled.scores, 1).float(), tokens)

    if args.stale:
        for weight in model.parameters():
            weight.mul_(1 + args.stale * torch.randn(weight.shape))
    attention = torch.cat([prompt["attention_mask"], mask.long()], 1)
    logits = teacher_force(model, sampled.sequences, attention, tokens.shape[1]) / args.trainer_temperature
    trainer = pick(logits, tokens).roll(args.shift, 1)
    entropy = torch.special.entr(logits.softmax(-1)).sum(-1)

    np.savez_compressed(
        args.output,
        trainer_logprobs=trainer.numpy(),
        inference_logprobs=sampler.where(mask, 0).numpy(),
        loss_mask=mask.numpy(),
        token_ids=tokens.int().numpy(),
        entropy=entropy.numpy(),
    )


if __name__ == "__main__":
    main()
