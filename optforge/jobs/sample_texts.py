"""generate.at_eval: a few texts from the model at each evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from optforge.data.samples import Facts
from optforge.generation.continuations import Continuations
from optforge.generation.decoders import check_fits_context
from optforge.generation.inference import Inference
from optforge.jobs.context import Context
from optforge.models.bundle import ModelBundle
from optforge.recipe.recipe import Recipe
from optforge.techniques.technique import Transformed
from optforge.training.managed_run import ManagedRun


class SampleTexts:
    def __init__(self, context: Context, bundle: ModelBundle, facts: Facts) -> None:
        """It refuses bad prompts now, before the training."""
        interface, tokenizer = bundle.interface, bundle.interface.tokenizer
        if facts.template and tokenizer:
            interface = replace(interface, tokenizer=lambda: tokenizer().with_template(facts.template))
        self.context, self.rows = context, list[list[object]]()
        self.bundle = replace(bundle, interface=interface, answers=bundle.answers or facts.answers)
        self.prompts = Continuations(context.job, self.bundle, context.emit)
        check_fits_context(self.bundle, self.prompts.ids, context.job.generate.new_tokens)

    def show(self, run: ManagedRun) -> None:
        """Every rank calls it, and the first generates."""
        context = self.context
        with run.gathered() as whole:
            if context.world.rank == 0:
                with torch.random.fork_rng([run.device] if run.device.type == "cuda" else []):
                    texts = self.prompts.decode(replace(self.bundle, model=whole), _WithinRun(run, whole)).texts
                for prompt, text in zip(context.job.generate.prompts, texts, strict=True):
                    context.say(f"  {prompt!r} -> {text!r}")
                    self.rows.append([run.steps, prompt, text])
                context.emit({"table": "samples", "columns": ["step", "prompt", "text"], "rows": self.rows})
                context.report(generate={"texts": texts, "step": run.steps})


class _WithinRun(Inference):
    """It changes nothing of a model that is being trained."""

    def __init__(self, run: ManagedRun, model: nn.Module) -> None:
        self.model, self.recipe, self.device, self.captures = model, Recipe(), run.device, False
        self.target, self._in_scope = (
            Transformed(model, None, self.recipe, run.device, []),
            run.in_scope,
        )

    @contextmanager
    def running(self) -> Iterator[None]:
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            with self._in_scope(), torch.no_grad(), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            for module, training in modes.items():
                module.training = training
