"""Trains a tiny language model, with the batch split over accumulation steps and ranks. It needs only torch.

    parity step --run 'python examples/step/train.py --batch 16' \
                --run 'python examples/step/train.py --batch 4 --accumulate 4' \
                --run 'torchrun --nproc-per-node 2 examples/step/train.py --batch 8'

That passes. Add `--mean-of-means` to the commands for the commonest fault.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

VOCABULARY = 50
PADDING = 0


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch", type=int, default=16, help="sequences in a micro-batch")
    parser.add_argument("--accumulate", type=int, default=1, help="micro-batches in a step")
    parser.add_argument("--mean-of-means", action="store_true", help="divide by each micro-batch's own tokens")
    args = parser.parse_args()

    torch.manual_seed(0)
    data = [torch.randint(1, VOCABULARY, (length,)) for length in torch.randint(3, 30, (64,)).tolist()]
    model: nn.Module = nn.Sequential(
        nn.Embedding(VOCABULARY, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, VOCABULARY)
    )
    rank, ranks = 0, 1
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        rank, ranks = dist.get_rank(), dist.get_world_size()
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    size = args.batch * args.accumulate * ranks
    for start in range(0, len(data), size):
        batch = data[start : start + size]
        targets_in_batch = sum(len(sequence) - 1 for sequence in batch)
        own = batch[rank::ranks]
        for first in range(0, len(own), args.batch):
            tokens = nn.utils.rnn.pad_sequence(own[first : first + args.batch], batch_first=True)
            logits, targets = model(tokens[:, :-1]), tokens[:, 1:]
            total = nn.functional.cross_entropy(logits.mT, targets, ignore_index=PADDING, reduction="sum")
            if args.mean_of_means:
                loss = total / (targets != PADDING).sum() / args.accumulate
            else:
                loss = total / targets_in_batch * ranks  # DDP averages over the ranks
            loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"rank {rank}: gradient norm {norm:.4f}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
