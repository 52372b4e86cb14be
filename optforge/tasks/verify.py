"""task=verify."""

import functools
from dataclasses import asdict, replace
from typing import Any

from torch import nn

from optforge.data.loader import training_order
from optforge.jobs.context import Context
from optforge.models.build import build_model
from optforge.training.model_options import ModelOptions
from optforge.verify.trials import Trials
from optforge.verify.verdict import verify_trials

_CHECKS_KEPT = 20


def run_task(context: Context) -> None:
    job, steps = context.job, context.job.verify.steps
    bundle = context.build_model()
    samples, _ = context.build_data(bundle)
    assert samples is not None
    context.describe(bundle)
    order = training_order(len(samples), job.batch_size, steps * job.batch_size, job.seed)
    batches = [samples.batch(rows) for rows in order]
    options = ModelOptions(bundle.loss_fn)
    del bundle

    def on_meta() -> tuple[nn.Module, Any]:
        empty = context.build_model()
        return empty.model, empty.weights

    def whole() -> nn.Module:
        settings = replace(job.model, meta=False)
        return build_model(settings, context.stored_weights, half=job.in_half, grow=job.tokenizes).model

    stored = on_meta if job.model.meta else None
    make_scheduler = functools.partial(context.make_scheduler, steps=steps)
    trials = Trials(whole, batches, context.make_optimizer, context.world, job.seed, options, make_scheduler, stored)
    verdict = verify_trials(trials, job.recipe, job.verify.tolerance)
    context.say(f"\n{verdict}")
    figures = {
        f"{quantity}_error": max((c.error for c in verdict.checks if c.quantity == quantity), default=0.0)
        for quantity in ("loss", "grad_norm", "update")
    }
    details = {key: getattr(verdict, key) for key in ("ok", "causes", "coupled", "notes", "reference")}
    details["checks"] = [asdict(check) for check in verdict.checks[:_CHECKS_KEPT]]
    context.report(applied=verdict.applied, metrics=figures, verify=details)
    if not verdict.ok:
        context.emit({"status": "failed", "reason": verdict.summary()})
