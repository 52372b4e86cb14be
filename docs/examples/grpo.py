"""One GRPO-style round of sampling and updating. `torchrun --nproc-per-node 2 grpo.py sharding=full`"""

import sys

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import optforge

PAD, END, PROMPT = 0, 1, 3


def build():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=6, eos_token_id=END, **sizes))
    return model, torch.optim.SGD(model.parameters(), lr=0.1), torch.randint(2, 6, (4, PROMPT))


def sample(model, prompts):
    """Four answers to each prompt, and how much more often each says token 2 than the others of its group."""
    rows, advantages = [], []
    for prompt in prompts.to(model.device):
        torch.manual_seed(prompt.sum())  # so that the answers do not depend on the number of ranks
        options = {"max_new_tokens": 40, "num_return_sequences": 4, "pad_token_id": PAD, "suppress_tokens": [PAD]}
        group = model.generate(prompt[None], do_sample=True, **options)
        rewards = (group[:, PROMPT:] == 2).sum(1).float()
        rows += group
        advantages.append((rewards - rewards.mean()) / (rewards.std() + 1e-4))
    return pad_sequence(rows, batch_first=True, padding_value=PAD), torch.cat(advantages)


def policy_loss(model, tokens, advantages):
    log_odds = model(tokens).logits[:, PROMPT - 1 : -1].float().log_softmax(-1).gather(-1, tokens[:, PROMPT:, None])
    answered = tokens[:, PROMPT:] != PAD
    return -(log_odds[..., 0] * advantages[:, None] * answered).sum() / answered.sum()


def train(recipe):
    model, optimizer, prompts = build()
    with optforge.apply_recipe(model, optimizer, recipe) as run:
        with run.gathered() as whole:  # each rank generates for as long as it needs
            answers = sample(whole, prompts.tensor_split(run.data_ranks)[run.data_rank])
        for tokens, advantages in run.microbatches(*answers):
            run.backward(policy_loss(run, tokens, advantages))
        run.update()
        return run.state_dict()


if __name__ == "__main__":
    train(optforge.load_recipe(*sys.argv[1:]))
