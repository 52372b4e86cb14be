"""Where a traced model can be cut, and where it is best cut."""

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from optforge.errors import RecipeError, suggest
from optforge.parallel.pipeline.partition import partition
from optforge.recipe.options.pipeline import Pipeline
from optforge.runtime import private
from optforge.runtime.trees import tensors_in
from optforge.tracing.layers import Call, LayerTrace
from optforge.tracing.repeats import WHOLE, Repeats

Value = tuple[int, int]  # a call, and a place among the tensors of its output

# Arithmetic that a device could do in the time that it moves one byte. Rough, as only the layers' ratios matter.
_FLOPS_PER_BYTE = {"cpu": 8, "cuda": 150}
_COPIES_OF_A_TRAINED_WEIGHT = 4  # itself, its gradient and Adam's two moments


@dataclass(frozen=True)
class Split:
    calls: tuple[str, ...]
    bounds: tuple[int, ...]  # chunk n makes the calls from bounds[n] up to bounds[n + 1]
    weights: tuple[frozenset[str], ...]  # that each chunk holds
    shares: tuple[float, ...]  # of the whole cost
    memory_bytes: tuple[int, ...]

    def calls_of(self, chunk: int) -> tuple[str, ...]:
        return self.calls[self.bounds[chunk] : self.bounds[chunk + 1]]


def find_layers(model: nn.Module, blocks: Iterable[nn.Module], split_points: Iterable[str]) -> list[str]:
    """The names of the blocks, and of the outermost modules beside them that have weights or state."""
    modules = dict(model.named_modules())
    for name in split_points:
        if not name or name not in modules:
            raise RecipeError(f"pipeline.split_points: the model has no module '{name}'. {suggest(name, modules)}")
    whole, wanted = set(blocks), {*blocks, *(modules[name] for name in split_points)}
    names = {module: name for name, module in modules.items()}

    def inside(parent: nn.Module) -> Iterable[str]:
        for child in parent.children():
            holds_more = any(module in wanted for module in child.modules() if module is not child)
            if child not in whole and (holds_more or type(child).forward is nn.Module.forward):
                yield from inside(child)
            elif child in wanted or list(child.parameters()) or private.stored_buffers(child):
                yield names[child]

    return list(dict.fromkeys(inside(model)))


def crossing(trace: LayerTrace, cut: int) -> list[Value]:
    """What the calls before `cut` have to send to those from it on. Refuses a cut that anything else crosses."""
    before = {source for call in trace.calls[:cut] for source in call.needs}
    after = {source for call in (*trace.calls[cut:], trace.result) for source in call.needs}
    values = sorted(source.key for source in after if source.kind == "output" and source.key[0] < cut)
    problems = [
        f"a value from inside {trace.calls[source.key].name}, which it does not return, is used later"
        for source in sorted(source for source in after if source.kind == "inside" and source.key < cut)
    ]
    problems += ["both sides use one random draw" for source in before & after if source.kind == "random"]
    problems += [
        f"{trace.calls[call].name} returns a tensor of {like(trace, (call, place)).dtype} that is used later"
        for call, place in values
        if not like(trace, (call, place)).is_floating_point()
    ]
    if problems:
        raise RecipeError(f"The model cannot be cut before {trace.calls[cut].name}: {problems[0]}.")
    return values


def like(trace: LayerTrace, value: Value) -> Tensor:
    return tensors_in(trace.calls[value[0]].output)[value[1]]


def weights_read(trace: LayerTrace, first: int, end: int) -> set[str]:
    calls = [*trace.calls[first:], trace.result] if end == len(trace.calls) else trace.calls[first:end]
    return {source.key for call in calls for source in call.needs if source.kind == "weight"}


@dataclass
class SplitPlanner:
    model: nn.Module  # with the dtypes that it will train in
    trace: LayerTrace  # of one micro-batch
    settings: Pipeline
    device: torch.device
    micro_batches: int
    shards: int  # ranks over which a stage's weights are spread
    checkpointed: dict[str, bool]  # layers, and whether they keep their matmuls' results
    holds_logits: bool
    repeats: Repeats = WHOLE  # if `model` lacks blocks that the trace has

    def plan(self) -> Split:
        calls, settings = self.trace.calls, self.settings
        if self.trace.changed_buffers:
            raise RecipeError(
                f"The model changes its buffer {self.trace.changed_buffers[0]} outside any layer, so each stage would "
                "have another value. Change it inside a submodule, or use pipeline=none."
            )
        limit = (settings.memory_limit_mb or math.inf) * 2**20 / (settings.chunks or 1)
        cuts = self._chosen_cuts() if settings.split_points else self._possible_cuts()
        worst, bounds = partition(
            len(calls),
            settings.all_chunks,
            cuts,
            lambda *run: self._cost(*run) if limit == math.inf or self._memory(*run) <= limit else math.inf,
        )
        if worst == math.inf:
            least = partition(len(calls), settings.all_chunks, cuts, self._memory)[0] * (settings.chunks or 1) / 2**20
            raise RecipeError(
                f"No split fits in pipeline.memory_limit_mb={settings.memory_limit_mb:g}. The smallest limit that "
                f"would is {math.ceil(least * 100) / 100:g}. More stages or a smaller micro_batch lower it."
            )
        runs = [(chunk, *bounds[chunk : chunk + 2]) for chunk in range(settings.all_chunks)]
        weights = [self._weights(first, end) for _, first, end in runs]
        weights[0] |= self._named.keys() - set().union(*weights)  # unused ones
        costs = [self._cost(*run) for run in runs]
        shares, memory = tuple(cost / sum(costs) for cost in costs), tuple(self._memory(*run) for run in runs)
        return Split(tuple(call.name for call in calls), bounds, tuple(map(frozenset, weights)), shares, memory)

    def _possible_cuts(self) -> list[int]:
        cuts, reasons = [], []
        for cut in range(1, len(self.trace.calls)):
            try:
                crossing(self.trace, cut)
                cuts.append(cut)
            except RecipeError as error:
                reasons.append(f"{error} ")
        if len(cuts) < self.settings.all_chunks - 1:
            raise RecipeError(
                f"{type(self.model).__name__} can be cut into {len(cuts) + 1} piece(s), "
                f"not {self.settings.all_chunks}. {''.join(reasons[:1])}Use fewer stages or chunks, or name "
                "inner modules in pipeline.split_points."
            )
        return cuts

    def _chosen_cuts(self) -> list[int]:
        cuts: list[int] = []
        for point in self.settings.split_points:
            calls = enumerate(self.trace.calls)
            cut = next((index for index, call in calls if f"{call.name}.".startswith(f"{point}.")), 0)
            if cut <= max(cuts, default=0):
                raise RecipeError(
                    f"pipeline.split_points: {point} cannot begin a piece. In the order in which they run, choose "
                    f"from: {', '.join(call.name for call in self.trace.calls[1:])}."
                )
            crossing(self.trace, cut)
            cuts.append(cut)
        return cuts

    @functools.cached_property
    def _named(self) -> dict[str, Tensor]:
        return self.repeats.spread(dict(self.model.named_parameters()))

    @functools.cached_property
    def _by_call(self) -> list[set[str]]:
        names, repeats = {weight: name for name, weight in self.model.named_parameters()}, self.repeats
        held = {
            repeats.shifted(name, shift): {repeats.shifted(names[weight], shift) for weight in module.parameters()}
            for name, module in self.model.named_modules(remove_duplicate=False)
            for shift in repeats.shifts_of(name)
            if repeats.shifted(name, shift) in self._called
        }
        return [weights_read(self.trace, n, n + 1) | held[call.name] for n, call in enumerate(self.trace.calls)]

    @functools.cached_property
    def _called(self) -> set[str]:
        return {call.name for call in self.trace.calls}

    def _weights(self, first: int, end: int) -> set[str]:
        return set().union(*self._by_call[first:end])

    def _cost(self, _: int, first: int, end: int) -> float:
        return self._costs_so_far[end] - self._costs_so_far[first]

    @functools.cached_property
    def _costs_so_far(self) -> list[float]:
        """In FLOPs. The backward pass is twice the forward, and makes and adds up a gradient of each weight."""
        costs, per_byte, result = [0.0], _FLOPS_PER_BYTE[self.device.type], self.trace.result
        for call, names in zip(self.trace.calls, self._by_call, strict=True):
            passes = 3 + (self.checkpointed.get(call.name) is False)
            gradient_bytes = sum(self._named[name].nbytes for name in names if self._named[name].requires_grad)
            costs.append(passes * (call.flops + per_byte * call.moved_bytes) + 4 * per_byte * gradient_bytes)
        # And the loss goes over the output a few times.
        costs[-1] += 3 * (result.flops + per_byte * (result.moved_bytes + 2 * self._output_bytes))
        return list(itertools.accumulate(costs))

    def _memory(self, chunk: int, first: int, end: int) -> int:
        weights = [self._named[name] for name in self._weights(first, end)]
        held = sum(w.nbytes * (_COPIES_OF_A_TRAINED_WEIGHT if w.requires_grad else 1) for w in weights) // self.shards
        gathered = 2 * sum(weight.nbytes for weight in weights) if self.shards > 1 else 0
        kept = sum(map(self._kept_bytes, self.trace.calls[first:end]))
        if end == len(self.trace.calls):
            kept += self.trace.result.saved_bytes + (2 * self._output_bytes if self.holds_logits else 0)
        passing = max((w.nbytes for w in weights if w.requires_grad), default=0)  # a gradient being added
        recomputed = max((c.saved_bytes for c in self.trace.calls[first:end] if c.name in self.checkpointed), default=0)
        return held + gathered + passing + recomputed + kept * self.settings.in_flight(chunk, self.micro_batches)

    def _kept_bytes(self, call: Call) -> int:
        if call.name not in self.checkpointed:
            return call.saved_bytes
        return call.input_bytes + (call.matmul_bytes if self.checkpointed[call.name] else 0)

    @property
    def _output_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors_in(self.trace.result.output))
