"""Predicts a step's memory and time from its trace.

An estimate is made in four stages:

1. `step_tracing` traces one micro-batch of a `Workload` through the real training step, and `trace_cache` keeps it.
2. `simulated_step` plays that trace on the simulated ranks of `ranks/`, for every micro-batch of the step.
3. `stage_memory` reads the peaks from each rank's ledger.
4. `estimator` drives all three, and returns the `Estimate` of `result`.
"""
