"""Tensor and context parallelism written with torch's own API, for a small decoder that is built to suit it.

It is the baseline against which layouts.py counts optforge's collectives. Context parallelism is Ulysses attention: an
all-to-all gives each rank all positions of some heads, and a second one gives it back all heads of its own positions.
"""

from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.nn import functional as F

from .by_hand import Step

VOCABULARY = 512
WIDTH = 64
_HEAD = 8
PLAN = {"[qkv]": "colwise", "up": "colwise", "out": "rowwise", "down": "rowwise", "embed": "rowwise"}
PLAN["head"] = "colwise_gather_output"


class Attention(nn.Module):
    group: Any = None  # This is the process group of the context-parallel ranks.

    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        heads = (layer(x).unflatten(-1, (-1, _HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(
            *(self.all_to_all(each, scatter_dim=1, gather_dim=2) for each in heads), is_causal=True
        )
        mixed = self.all_to_all(mixed, scatter_dim=2, gather_dim=1)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def all_to_all(self, x: Tensor, scatter_dim: int, gather_dim: int) -> Tensor:
        if self.group is None:
            return x
        parts = torch.stack(x.chunk(self.group.size(), scatter_dim)).contiguous()
        return torch.cat(all_to_all_single_autograd(parts, None, None, self.group).unbind(), gather_dim)


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.RMSNorm(WIDTH)
        self.attention = Attention()
        self.second = nn.RMSNorm(WIDTH)
        self.mlp = Mlp()

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


class Decoder(nn.Module):
    def __init__(self, blocks: int = 4) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.norm = nn.RMSNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def layout_by_hand(model: Decoder, tensor: int, context: int) -> Step:
    """Returns a step of AdamW with clipping, with sequence and loss parallelism as torchtitan has them.

    FSDP2 shards the weights over all ranks that are not tensor-parallel.
    """
    shards = dist.get_world_size() // tensor
    mesh = init_device_mesh("cpu", (shards, tensor), mesh_dim_names=("shard", "tensor"))
    group = init_device_mesh("cpu", (shards // context, context, tensor)).get_group(1)
    if tensor > 1:
        gather = tp.PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
        plan: dict[str, Any] = dict.fromkeys(("blocks.*.attention", "blocks.*.mlp"), gather)
        plan |= {f"blocks.*.{name}": tp.ColwiseParallel() for name in ("attention.[qkv]", "mlp.up")}
        plan |= {
            f"blocks.*.{name}": tp.RowwiseParallel(output_layouts=Shard(1)) for name in ("attention.out", "mlp.down")
        }
        plan |= dict.fromkeys(("blocks.*.first", "blocks.*.second", "norm"), tp.SequenceParallel())
        plan["embed"] = tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1))
        plan["head"] = tp.ColwiseParallel(input_layouts=Shard(1), use_local_output=False)
        tp.parallelize_module(model, mesh["tensor"], plan)
    if context > 1:
        for block in model.blocks:
            block.attention.group = group
    if shards > 1:
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh["shard"])
    optimizer = torch.optim.AdamW(model.parameters())

    def step(inputs: Tensor, target: Tensor) -> None:
        inputs, target = (each.chunk(context, 1)[group.rank()] for each in (inputs, target))
        with tp.loss_parallel() if tensor > 1 else nullcontext():
            F.cross_entropy(model(inputs).flatten(0, 1), target.flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step
