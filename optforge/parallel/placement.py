"""Brings weights to the device, equal on all ranks, a few at a time. Those on the meta device are read from files."""

import functools
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optforge.errors import RecipeError
from optforge.parallel.tensor.shard_spec import MARK, ShardSpec
from optforge.runtime import private
from optforge.runtime.world import World, tracing_alone
from optforge.techniques.cpu.heap import return_freed_memory
from optforge.techniques.huggingface import initialise, pretrained_parts, without_peft_wrappers
from optforge.techniques.quantization.quantized_weights import BLOCK, QuantizedLayout

HALVES = (torch.bfloat16, torch.float16)
_ROWS_SAMPLED = 64
_CHECKSUM_CHUNK = 2**20  # elements
_CHECKSUM_COLUMNS = 509  # a prime, so that the rows of a weight do not line up with those of the table


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None for what a file holds as integers, or in 8 bits
    read: Callable[[], Tensor]
    is_quantized: bool = False


class Placement:
    def __init__(self, model: nn.Module, source: dict[str, Stored] | None, world: World, outside: list[Tensor]) -> None:
        """Checks that every meta tensor can be loaded, and changes nothing. `outside` is what is not in the model."""
        self.model, self.world, self.outside = model, world, outside
        self.casts: dict[int, torch.dtype] = {}
        self.quantized_layouts: dict[int, QuantizedLayout] = {}
        self.cuts: dict[int, ShardSpec] = {}
        self.optimizer: Any = None  # whose state is cut with its weights
        self.fingerprints: dict[str, int] = {}  # of the frozen weights as they came, by name
        self.checksums: dict[str, int] = {}  # likewise
        self._names = {id(weight): name for name, weight in model.named_parameters()}
        self._placed: set[int] = set()
        self._are_equal = False
        self._readers: dict[int, Callable[[], Tensor]] = {}
        self._frozen_halves: list[tuple[Tensor, Any]] = []
        stored = source or {}
        aliases: dict[int, list[str]] = defaultdict(list)
        tensors = {}
        named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
        for alias, tensor in named:
            aliases[id(tensor)] += [alias, *published_names(model, alias)]
            tensors[id(tensor)] = tensor
        if source is not None and not any(tensor.is_meta for tensor in tensors.values()):
            raise RecipeError("weights= fills a model on the meta device, and this one has its values. Drop weights=.")
        in_state = {id(getattr(*slot)) for slot in private.stored_buffers(model)}
        for key, tensor in tensors.items():
            name = next((name for name in aliases[key] if name in stored), None)
            if name is not None and (tensor.is_meta or key in in_state):
                if stored[name].shape != tuple(tensor.shape):
                    raise RecipeError(
                        f"{name} has the shape {stored[name].shape} in the weights and {tuple(tensor.shape)} in the "
                        "model. Pass the weights of this model."
                    )
                if stored[name].is_quantized and tensor.is_floating_point():
                    raise RecipeError(
                        f"{name} is stored as integers or in 8 bits, and means nothing without its scales. Load the "
                        "model with transformers, as model.meta=false does, or give weights that are not quantized."
                    )
                self._readers[key] = stored[name].read
                if isinstance(tensor, nn.Parameter) and not tensor.requires_grad and stored[name].dtype in HALVES:
                    self._frozen_halves.append((tensor, stored[name].dtype))
            elif tensor.is_meta:
                self._readers[key] = _recomputed_buffer(model, aliases[key][0], source)

    def keep_frozen_as_stored(self) -> None:
        """Frozen meta weights take the half dtype of their file."""
        for weight, dtype in self._frozen_halves:
            if weight.is_meta and weight.dtype == torch.float32:
                weight.data = weight.data.to(dtype)

    def place(self, tensors: Iterable[Tensor]) -> None:
        """Each tensor stays the same object, so ties and the optimizer's references hold."""
        if self._readers:
            return_freed_memory()  # of the whole blocks that have been sharded
        for tensor in tensors:
            if id(tensor) in self._placed:
                continue
            self._placed.add(id(tensor))
            dtype, device = self.casts.get(id(tensor), tensor.dtype), self.world.device
            read, packing = self._readers.pop(id(tensor), None), self.quantized_layouts.get(id(tensor))
            value = read() if read else tensor.data
            if id(tensor) in self._names and not tensor.requires_grad and not tracing_alone.get():
                self.fingerprints[self._names[id(tensor)]] = fingerprint_of(value, packing)
                self.checksums[self._names[id(tensor)]] = checksum_of(value)
            value = packing.encode(value, device) if packing else value.to(device, dtype, copy=bool(read))
            if read:
                _swap_in(tensor, value)
            else:
                tensor.data = value
                if not self._are_equal:
                    self.world.copy_from_first(tensor)
            if cut := self.cuts.get(id(tensor)):
                self._cut(tensor, cut)
            if tensor.is_leaf:
                tensor.grad = None

    def _cut(self, weight: Tensor, cut: ShardSpec) -> None:
        state = self.optimizer.state.get(weight, {})
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == weight.shape:
                state[key] = cut.take(value).clone(memory_format=torch.contiguous_format)
        weight.data, vars(weight)[MARK] = cut.take(weight.data).clone(memory_format=torch.contiguous_format), cut

    def make_equal(self) -> None:
        """Gives all ranks the first one's values where they lie, so that each can then place its own part alone."""
        for tensor in (*self.model.parameters(), *self.model.buffers(), *self.outside):
            if not tensor.is_meta:
                self.world.copy_from_first(tensor)
        self._are_equal = True

    def leave_out(self, weight: Tensor) -> None:
        """Keeps its shape and none of its memory. It reads as NaN, so that no use of it goes unnoticed."""
        cut = self.cuts.get(id(weight))
        shape = cut.own_shape(weight.shape) if cut else weight.shape
        value = nothing(shape, self.casts.get(id(weight), weight.dtype), self.world.device)
        if weight.is_meta:
            _swap_in(weight, value)
        weight.data, weight.grad = value, None
        vars(weight).update({"on_another_stage": True, MARK: cut})

    def place_all(self) -> None:
        self.place([*self.model.parameters(), *self.model.buffers(), *self.outside])


def fingerprint_of(weight: Tensor, packing: QuantizedLayout | None = None) -> int:
    """Tells one model's weight from another's by a sample, whichever precision it was loaded in."""
    if weight.layout != torch.strided or not weight.numel():
        return 0
    rows = torch.atleast_2d(weight.detach())
    sample = rows[:: -(-len(rows) // _ROWS_SAMPLED)].flatten(1)[:, :BLOCK].cpu()
    sample = replace(packing, columns=sample.shape[1]).rounded(sample) if packing else sample
    # Adding zero makes one zero of the two.
    return zlib.crc32((sample.real.bfloat16().float() + 0).contiguous().numpy())  # type: ignore[arg-type]


def checksum_of(weight: Tensor) -> int:
    """Of all of a weight, rounded to bf16 so that the precision it was loaded in does not matter.

    Its bits are laid out as a table of integers, whose rows and columns are summed where the weight lies. Sums of
    integers are the same on every device, and only they travel to the host.
    """
    if weight.layout != torch.strided or not weight.is_floating_point():
        return 0
    sums = [torch.zeros(0, dtype=torch.int32, device=weight.device)]
    for chunk in weight.detach().flatten().split(_CHECKSUM_CHUNK):
        values = F.pad(chunk.bfloat16(), (0, -len(chunk) % (2 * _CHECKSUM_COLUMNS))) + 0  # one zero for the two
        table = values.view(torch.int32).view(-1, _CHECKSUM_COLUMNS)
        sums += [table.sum(0, dtype=torch.int32), table.sum(1, dtype=torch.int32)]
    return zlib.crc32(torch.cat(sums).cpu().numpy())  # type: ignore[arg-type]


def nothing(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), float("nan") if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(shape)


def _swap_in(tensor: Tensor, value: Tensor) -> None:
    loaded = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
    vars(loaded).update(vars(tensor))
    torch.utils.swap_tensors(tensor, loaded)
    private.reattach_gradient_hooks(tensor)


def published_names(model: nn.Module, name: str) -> list[str]:
    """A transformers checkpoint may lack the prefix of the base model, and knows nothing of a PEFT wrapper."""
    prefix = next((part.base_model_prefix for part in pretrained_parts(model)), None)
    plain = without_peft_wrappers(name)
    return [plain, plain.removeprefix(f"{prefix}.")] if prefix else [plain]


def _recomputed_buffer(model: nn.Module, name: str, source: object) -> Callable[[], Tensor]:
    """A buffer outside the state dict, such as a rotary table, is worked out again by its module, if it can."""
    owner_name, _, attribute = name.rpartition(".")
    owner = model.get_submodule(owner_name)
    empty = getattr(owner, attribute)
    if source is None:
        raise RecipeError(
            f"{name} is on the meta device. Pass weights= with a safetensors file or folder to load from."
        )
    if isinstance(empty, nn.Parameter) or (owner, attribute) in private.stored_buffers(owner):
        raise RecipeError(f"The weights have no {name}. Pass the weights of this model, or build that part off meta.")
    initialisers: list[Any] = [functools.partial(initialise, part, owner) for part in pretrained_parts(model)[:1]]
    initialisers += [getattr(owner, each) for each in ("reset_parameters", "init_weights") if hasattr(owner, each)]
    only_meta = all(weight.is_meta for weight in owner.parameters())
    for fill in initialisers if empty.is_floating_point() and only_meta else []:
        setattr(owner, attribute, torch.full(empty.shape, float("nan"), dtype=empty.dtype))
        fill()
        value = getattr(owner, attribute)
        setattr(owner, attribute, empty)
        if not value.is_meta and not value.isnan().any():
            return value.detach
    raise RecipeError(
        f"The buffer {name} is on the meta device and in no state dict, so nothing can fill it. "
        'Create it with device="cpu", fill it in a reset_parameters method, or add it to the weights.'
    )
