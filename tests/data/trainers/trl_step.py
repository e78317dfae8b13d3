"""Runs the installed GRPOTrainer's `training_step` on two micro-batches, and prints each one's batch and gradient.

The gradient is with respect to the logprobs that the real model gives. Nothing here imports parity.
"""

import json
import sys

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

MASKS = torch.tensor([[[1, 1, 1, 1], [1, 0, 0, 0]], [[1, 1, 0, 0], [1, 1, 1, 0]]])


class Watched(GRPOTrainer):
    def _prepare_inputs(self, inputs):
        return inputs

    def _get_per_token_logps_and_entropies(self, *args, **kwargs):
        result = super()._get_per_token_logps_and_entropies(*args, **kwargs)
        self.logprobs, self.entropies = result[:2]
        self.logprobs.retain_grad()
        return result


def trainer_with(options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=8, **sizes)).save_pretrained("model")
    words = Tokenizer(models.WordLevel({str(number): number for number in range(8)}, unk_token="0"))
    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_generations": 2}
    trainer = Watched(
        "model",
        reward_funcs=lambda completions, **rest: [0.0] * len(completions),
        args=GRPOConfig("out", use_cpu=True, bf16=False, report_to="none", **batches, **options),
        train_dataset=Dataset.from_dict({"prompt": ["1"] * 4}),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2"),
    )
    trainer.current_gradient_accumulation_steps = 2
    return trainer


def micro_batches(trainer):
    for mask in MASKS:
        batch = {
            "advantages": torch.tensor([1.0, -0.5]),
            "completion_mask": mask,
            "old_per_token_logps": -2.0 + 0.5 * torch.randn(2, 4),
            "ref_per_token_logps": -2.0 + 0.5 * torch.randn(2, 4),
        }
        ids = {"prompt_ids": torch.ones(2, 2).long(), "completion_ids": torch.randint(3, 8, (2, 4))}
        inputs = {**batch, **ids, "prompt_mask": torch.ones(2, 2).long(), "num_items_in_batch": MASKS.sum()}
        loss = trainer.training_step(trainer.model, inputs, None)
        seen = {"per_token_logps": trainer.logprobs, "entropies": trainer.entropies, "gradient": trainer.logprobs.grad}
        yield {name: values.tolist() for name, values in {**batch, **seen, "loss": loss}.items()}


print(json.dumps([list(micro_batches(trainer_with(options))) for options in json.loads(sys.argv[1])]))
