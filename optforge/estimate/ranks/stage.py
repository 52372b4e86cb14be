"""A rank of one stage of a pipeline."""

from collections import defaultdict
from collections.abc import Collection, Hashable

from optforge.estimate.ranks.rank import SimulatedRank
from optforge.tracing.trace import Event, Phase


class StageRank(SimulatedRank):
    """Holds its stage's full weights and gradients during a step, and reduces the gradients once, at its end.

    That is so under FSDP2 too, whose shards then lie beside them, because torch's schedules keep a unit gathered from
    its first backward pass on.
    """

    def place(self) -> None:
        super().place()
        self._weights_put_off_for: Hashable = None  # It is the micro-batch whose `backward` is being played.
        self._half_gradients: list[str] = []  # The weights whose gradients FSDP2 has not yet widened.
        self._hold_ddp_buckets()
        self._tied = self._tied_weights() if self.policy.shards > 1 else set()
        if self.policy.shards > 1:
            for name in self.recorded(self.weights):
                widening = self.simulation.widening(name)
                if name in self._tied and widening == 1:  # The traced weight is itself the one that is stepped.
                    continue
                nbytes = round(self.weights[name].nbytes * widening * self.share_of(name))
                self.ledger.take(("shard", name), nbytes, "parameters", name)

    def share_of(self, name: str) -> float:
        return 1 if name in self._tied else 1 / self.policy.shards

    def _tied_weights(self) -> set[str]:
        """Returns the weights that several layers compute with. A pipeline's FSDP2 leaves those unsharded."""
        trace = self.replay.trace
        cache = self.simulation.traced.costs
        if "tied weights" not in cache:
            readers = defaultdict(set)
            for call, events in trace.segments["forward"]:
                for event in events:
                    if event.is_view:
                        continue
                    for number in event.reads:
                        buffer = trace.buffers[number]
                        if buffer.role == "parameters":
                            readers[buffer.weight].add(trace.calls[call])
            cache["tied weights"] = {name for name, layers in readers.items() if len(layers) > 1}
        return cache["tied weights"]

    def on_gradient(self, key: Hashable, name: str) -> None:
        if self.policy.gather_dtype:  # FSDP2 adds them to its fp32 sums only at the end of the unit.
            self.ledger.rename(key, ("half gradient", name))
            self._half_gradients.append(name)
        else:
            self.keep_widened(key, ("gradient", name), name)

    def backward_to_inputs(self, micro_batch: Hashable, calls: range) -> None:
        """Keeps the gradient of each output that a weight went into, from which the weight's own is computed later."""
        if calls.start == 0:  # The first chunk's inputs need no gradient, so torch puts off all of its backward pass.
            return
        for segment in self.replay.segments["forward"]:
            is_loss = segment.call == len(self.replay.calls) - 1  # The chunked loss has its gradients already.
            if segment.call in calls and not is_loss:
                _call, events = self.replay.trace.segments["forward"][segment.index]
                key = (micro_batch, "output gradients", segment.call)
                layer = self.replay.calls[segment.call]
                self.ledger.take(key, self._bytes_of_outputs_of_weights(events), "activations", layer)

    def backward(self, micro_batch: Hashable, calls: range, held: Collection[str]) -> None:
        self._weights_put_off_for = micro_batch
        super().backward(micro_batch, calls, held)

    def after(self, phase: Phase, call: int) -> None:
        if phase == "forward":
            return
        self.ledger.give((self._weights_put_off_for, "output gradients", call))
        for name in self._half_gradients:
            self.keep_widened(("half gradient", name), ("gradient", name), name)
        self._half_gradients.clear()

    def _bytes_of_outputs_of_weights(self, events: list[Event]) -> int:
        """Returns the size of the results of those forward operators that apply a trained weight to an activation."""
        trace = self.replay.trace
        casts_of_weights: set[int] = set()

        def is_trained(number: int) -> bool:
            name = trace.buffers[number].weight
            return number in casts_of_weights or (name is not None and trace.weights[name].trainable)

        nbytes = 0
        for event in events:
            reads_trained = [is_trained(number) for number in event.reads]
            if not event.made or not any(reads_trained):
                continue
            if all(reads_trained):
                casts_of_weights.update(event.made)
            else:
                nbytes += trace.buffers[event.made[0]].nbytes
        return nbytes

    def update(self) -> None:
        # FSDP2's all-gather and reduce-scatter together cost as much as DDP's all-reduce.
        self.start_collective("all_reduce", self.bytes_of(self.trained))
        super().update()
        self._hold_ddp_buckets()

    def _hold_ddp_buckets(self) -> None:
        """Under DDP the gradients add up in its buckets, which are there all the time."""
        if self.policy.replicas > 1:
            for name in self.recorded(self.trained):
                self.ledger.take(("gradient", name), self.weights[name].nbytes, "gradients", name)
