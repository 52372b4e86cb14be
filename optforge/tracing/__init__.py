"""Runs a model without weights, and says what its operators cost.

The files build on each other in this order:

1. `weightless` makes tensors that have a shape and no memory, and `tracer` runs torch code on them. `as_cuda` makes
   that code take the paths that it would take on a GPU.
2. `recorder` turns the operators of one training step into a `StepTrace`. `layers` records a forward pass layer by
   layer, for cutting a model into pipeline stages.
3. `repeats` lets a trace leave out repeated blocks, and `step_replay` puts them back.
4. `operator_costs` counts an operator's arithmetic and bytes, and `curves` and `cost_model` turn those into time.
5. `timelines`, `memory_ledger` and `allocator` keep the time and the memory of one simulated rank.
"""
