"""Chooses the cuts of a pipeline, so that its slowest chunk is as fast as it can be within a limit on memory.

Equal numbers of blocks would not do that. The head and the loss of a small language model cost as much as several
blocks, so the last chunk gets fewer blocks than the others.
"""

import functools
import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from optforge.errors import RecipeError
from optforge.parallel.pipeline.cuts import values_crossing, weights_read
from optforge.parallel.pipeline.partition import partition
from optforge.recipe.options.pipeline import Pipeline
from optforge.runtime.trees import tensors_in
from optforge.tracing.layers import Call, LayerTrace
from optforge.tracing.repeats import NO_REPEATS, Repeats

# The arithmetic that a device could do in the time that it moves one byte. It is rough, as only ratios matter here.
_FLOPS_PER_BYTE = {"cpu": 8, "cuda": 150}
_PASSES = 3  # The backward pass costs twice as much as the forward pass.
_MOVES_OF_A_GRADIENT = 4  # It is written, and then added to the sum with two reads and a write.
_COPIES_OF_A_TRAINED_WEIGHT = 4  # They are itself, its gradient and Adam's two moments.
_MIB = 2**20


@dataclass(frozen=True)
class Split:
    """A model cut into chunks.

    Attributes:
        calls: The name of the layer of each call, in order.
        edges: Chunk n makes the calls from edges[n] up to edges[n + 1].
        weights: The names of the weights that each chunk holds. A tied weight may be in several.
        shares: Each chunk's predicted share of the model's cost.
        memory_bytes: Each chunk's predicted peak of memory.
    """

    calls: tuple[str, ...]
    edges: tuple[int, ...]
    weights: tuple[frozenset[str], ...]
    shares: tuple[float, ...]
    memory_bytes: tuple[int, ...]

    def call_range(self, chunk: int) -> range:
        """Returns the numbers of the calls that the chunk makes."""
        return range(self.edges[chunk], self.edges[chunk + 1])

    def calls_of(self, chunk: int) -> tuple[str, ...]:
        """Returns the names of the layers that the chunk calls, in order."""
        return self.calls[self.edges[chunk] : self.edges[chunk + 1]]


@dataclass
class SplitPlanner:
    """Predicts the time and the memory of any run of calls, and chooses the cuts from that.

    Attributes:
        model: The model, with the dtypes that it will train in. It needs no values.
        trace: The calls of one micro-batch.
        settings: The recipe's pipeline group.
        device: The kind of device that the stages run on.
        micro_batches: The number of micro-batches in a step.
        shards: The number of ranks over which a stage's weights are sharded.
        checkpointed: The layers under activation checkpointing, and whether each keeps the results of its matmuls.
        holds_logits: Whether the loss holds all the logits, as it does unless it is computed in pieces.
        repeats: The blocks that `trace` has and `model` lacks, as in an estimate.
    """

    model: nn.Module
    trace: LayerTrace
    settings: Pipeline
    device: torch.device
    micro_batches: int
    shards: int
    checkpointed: dict[str, bool]
    holds_logits: bool
    repeats: Repeats = NO_REPEATS

    def plan(self) -> Split:
        """Returns the best split, or refuses a model that has none."""
        if self.trace.changed_buffers:
            raise RecipeError(
                f"The model changes its buffer {self.trace.changed_buffers[0]} outside any layer, so each stage would "
                "have another value. Change it inside a submodule, or use pipeline=none."
            )
        edges = self._best_edges()

        weights = []
        costs = []
        memory = []
        for chunk, (first, end) in enumerate(itertools.pairwise(edges)):
            weights.append(self._weight_names(first, end))
            costs.append(self._cost(first, end))
            memory.append(self._memory(chunk, first, end))
        unused_weights = self._weight_named.keys() - set().union(*weights)
        weights[0] |= unused_weights

        return Split(
            calls=tuple(call.name for call in self.trace.calls),
            edges=edges,
            weights=tuple(frozenset(names) for names in weights),
            shares=tuple(cost / sum(costs) for cost in costs),
            memory_bytes=tuple(memory),
        )

    def _best_edges(self) -> tuple[int, ...]:
        settings = self.settings
        call_count = len(self.trace.calls)
        chunks_a_stage = settings.chunks or 1
        cuts = self._chosen_cuts() if settings.split_points else self._possible_cuts()

        def cost_if_it_fits(chunk: int, first: int, end: int) -> float:
            limit_mb = settings.memory_limit_mb
            if limit_mb and self._memory(chunk, first, end) > limit_mb * _MIB / chunks_a_stage:
                return math.inf
            return self._cost(first, end)

        fastest = partition(call_count, settings.all_chunks, cuts, cost_if_it_fits)
        if fastest.largest == math.inf:
            smallest = partition(call_count, settings.all_chunks, cuts, self._memory)
            least_mb = smallest.largest * chunks_a_stage / _MIB
            raise RecipeError(
                f"No split fits in pipeline.memory_limit_mb={settings.memory_limit_mb:g}. The smallest limit that "
                f"would is {math.ceil(least_mb * 100) / 100:g}. More stages or a smaller micro_batch lower it."
            )
        return fastest.edges

    def _possible_cuts(self) -> list[int]:
        cuts = []
        first_refusal = ""
        for cut in range(1, len(self.trace.calls)):
            try:
                values_crossing(self.trace, cut)
            except RecipeError as error:
                first_refusal = first_refusal or f"{error} "
            else:
                cuts.append(cut)
        if len(cuts) + 1 < self.settings.all_chunks:
            raise RecipeError(
                f"{type(self.model).__name__} can be cut into {len(cuts) + 1} piece(s), "
                f"not {self.settings.all_chunks}. {first_refusal}Use fewer stages or chunks, or name "
                "inner modules in pipeline.split_points."
            )
        return cuts

    def _chosen_cuts(self) -> list[int]:
        """Returns the cuts before the first call in each module of `pipeline.split_points`."""
        names = [call.name for call in self.trace.calls]
        cuts: list[int] = []
        for point in self.settings.split_points:
            calls_inside = [index for index, name in enumerate(names) if f"{name}.".startswith(f"{point}.")]
            previous_cut = cuts[-1] if cuts else 0
            if not calls_inside or calls_inside[0] <= previous_cut:
                raise RecipeError(
                    f"pipeline.split_points: {point} cannot begin a piece. In the order in which they run, choose "
                    f"from: {', '.join(names[1:])}."
                )
            values_crossing(self.trace, calls_inside[0])  # It refuses a cut that is not possible.
            cuts.append(calls_inside[0])
        return cuts

    # The weights of a run of calls.

    @functools.cached_property
    def _weight_named(self) -> dict[str, Tensor]:
        return self.repeats.spread(dict(self.model.named_parameters()))

    @functools.cached_property
    def _weight_names_by_call(self) -> list[set[str]]:
        """A call needs all the weights of its layer, and any others that it reads."""
        repeats = self.repeats
        called = {call.name for call in self.trace.calls}
        names = {weight: name for name, weight in self.model.named_parameters()}
        held_by_layer = {}
        for module_name, module in self.model.named_modules(remove_duplicate=False):
            for shift in repeats.shifts_of(module_name):
                layer = repeats.shifted(module_name, shift)
                if layer in called:
                    held_by_layer[layer] = {repeats.shifted(names[weight], shift) for weight in module.parameters()}
        return [
            held_by_layer[call.name] | weights_read(self.trace, index, index + 1)
            for index, call in enumerate(self.trace.calls)
        ]

    def _weight_names(self, first: int, end: int) -> set[str]:
        return set().union(*self._weight_names_by_call[first:end])

    # The time of a run of calls, in FLOPs.

    def _cost(self, first: int, end: int) -> float:
        return self._cost_before[end] - self._cost_before[first]

    @functools.cached_property
    def _cost_before(self) -> list[float]:
        """Entry n is the cost of all calls before call n, forward and backward."""
        flops_per_byte = _FLOPS_PER_BYTE[self.device.type]
        costs = []
        for call, names in zip(self.trace.calls, self._weight_names_by_call, strict=True):
            recomputes_matmuls = call.name in self.checkpointed and not self.checkpointed[call.name]
            passes = _PASSES + 1 if recomputes_matmuls else _PASSES
            forward = call.flops + flops_per_byte * call.moved_bytes
            weights = [self._weight_named[name] for name in names]
            gradient_bytes = sum(weight.nbytes for weight in weights if weight.requires_grad)
            costs.append(passes * forward + _MOVES_OF_A_GRADIENT * flops_per_byte * gradient_bytes)

        # The last call also pays for the rest of the model, and for a loss that reads and writes the output.
        result = self.trace.result
        costs[-1] += _PASSES * (result.flops + flops_per_byte * (result.moved_bytes + 2 * self._output_bytes))
        return list(itertools.accumulate(costs, initial=0.0))

    # The peak of memory of a run of calls.

    def _memory(self, chunk: int, first: int, end: int) -> int:
        calls = self.trace.calls[first:end]
        weights = [self._weight_named[name] for name in self._weight_names(first, end)]
        trained_sizes = [weight.nbytes for weight in weights if weight.requires_grad]
        frozen_sizes = [weight.nbytes for weight in weights if not weight.requires_grad]

        state = (_COPIES_OF_A_TRAINED_WEIGHT * sum(trained_sizes) + sum(frozen_sizes)) // self.shards
        if self.shards > 1:  # During a step, the full weights and their gradients lie beside the shards.
            state += 2 * sum(weight.nbytes for weight in weights)
        gradient_being_added = max(trained_sizes, default=0)
        recomputed = max((call.saved_bytes for call in calls if call.name in self.checkpointed), default=0)

        activations = sum(self._kept_bytes(call) for call in calls)
        if end == len(self.trace.calls):
            activations += self.trace.result.saved_bytes
            if self.holds_logits:
                activations += 2 * self._output_bytes
        in_flight = self.settings.in_flight(chunk, self.micro_batches)
        return state + gradient_being_added + recomputed + in_flight * activations

    def _kept_bytes(self, call: Call) -> int:
        """Returns what one micro-batch keeps of this call until its backward pass."""
        if call.name not in self.checkpointed:
            return call.saved_bytes
        if self.checkpointed[call.name]:
            return call.input_bytes + call.matmul_bytes
        return call.input_bytes

    @property
    def _output_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors_in(self.trace.result.output))
