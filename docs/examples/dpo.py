"""DPO with a sharded reference model. `torchrun --nproc-per-node 2 dpo.py sharding=full`"""

import copy
import sys

import torch
import transformers
from torch.nn import functional as F

import optforge


def build():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    policy = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, use_cache=False, **sizes))
    data = torch.randint(64, (4, 8, 2, 12))  # batches of pairs of a chosen and a rejected answer
    return policy, copy.deepcopy(policy).eval(), torch.optim.SGD(policy.parameters(), lr=0.1), data


def preference(model, pairs):
    tokens = pairs.flatten(0, 1)
    logprobs = optforge.token_logprobs(model(tokens).logits[:, :-1], tokens[:, 1:])  # The logits are never held.
    chosen, rejected = logprobs.sum(1).view(-1, 2).unbind(1)
    return chosen - rejected


def dpo_loss(policy, reference, pairs):
    return -F.logsigmoid(0.1 * (preference(policy, pairs) - preference(reference, pairs))).mean()


def train(recipe):
    policy, reference, optimizer, data = build()
    with (
        optforge.apply_recipe(policy, optimizer, recipe) as run,
        optforge.apply_recipe(reference, None, recipe) as frozen,
    ):
        for batch in data:
            for pairs, _ in run.microbatches(batch.tensor_split(run.data_ranks)[run.data_rank]):
                run.backward(dpo_loss(run, frozen, pairs))
            run.update()
        return run.state_dict()


if __name__ == "__main__":
    train(optforge.load_recipe(*sys.argv[1:]))
