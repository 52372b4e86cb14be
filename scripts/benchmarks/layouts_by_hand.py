"""Tensor and context parallelism written with torch's own API, for a small decoder that is built to suit it."""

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

VOCABULARY, WIDTH, _HEAD = 512, 64, 8
PLAN = {"[qkv]": "colwise", "up": "colwise", "out": "rowwise", "down": "rowwise", "embed": "rowwise"}
PLAN["head"] = "colwise_gather_output"


class Attention(nn.Module):
    group: Any = None  # of the context ranks

    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        heads = (layer(x).unflatten(-1, (-1, _HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(*(self.trade(each, 1, 2) for each in heads), is_causal=True)
        return self.out(self.trade(mixed, 2, 1).transpose(1, 2).flatten(2))

    def trade(self, x: Tensor, cut: int, join: int) -> Tensor:
        if self.group is None:
            return x
        parts = torch.stack(x.chunk(self.group.size(), cut)).contiguous()
        return torch.cat(all_to_all_single_autograd(parts, None, None, self.group).unbind(), join)


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.attention, self.second, self.mlp = nn.RMSNorm(WIDTH), Attention(), nn.RMSNorm(WIDTH), Mlp()

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


class Decoder(nn.Module):
    def __init__(self, blocks: int = 4) -> None:
        super().__init__()
        self.embed, self.blocks = nn.Embedding(VOCABULARY, WIDTH), nn.ModuleList(Block() for _ in range(blocks))
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def layout_by_hand(model: Decoder, tensor: int, context: int) -> Step:
    """Clipped AdamW, with sequence and loss parallelism as torchtitan has them. FSDP2 shards over the other ranks."""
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
    for block in model.blocks if context > 1 else ():
        block.attention.group = group
    for module in (*model.blocks, model) if shards > 1 else ():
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
