"""`generate.at_eval`: a few texts from the model at each evaluation of a training."""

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
    """Generates from `generate.prompts` with the weights of a run, and leaves the training as it would have been."""

    def __init__(self, context: Context, bundle: ModelBundle, facts: Facts) -> None:
        """Refuses bad prompts before the training starts. `facts` say how the training data was encoded."""
        # The prompts are put in the form that the model is about to learn.
        interface = bundle.interface
        tokenizer = interface.tokenizer
        if facts.template and tokenizer:
            interface = replace(interface, tokenizer=lambda: tokenizer().with_template(facts.template))
        self._bundle = replace(bundle, interface=interface, answers=bundle.answers or facts.answers)
        self._context = context
        self._table_rows: list[list[object]] = []
        self._prompts = Continuations(context.job, self._bundle, context.emit)
        check_fits_context(self._bundle, self._prompts.ids, context.job.generate.new_tokens)

    def show(self, run: ManagedRun) -> None:
        """Shows a text for each prompt. Every rank calls it to gather the weights, and the first generates."""
        context = self._context
        with run.gathered() as full_model:
            if context.world.rank != 0:
                return
            bundle = replace(self._bundle, model=full_model)
            # Decoding sets the seed, which must not change the dropout of the steps to come.
            with torch.random.fork_rng([run.device] if run.device.type == "cuda" else []):
                texts = self._prompts.decode(bundle, _InferenceInRun(run, full_model)).texts
            for prompt, text in zip(context.job.generate.prompts, texts, strict=True):
                context.say(f"  {prompt!r} -> {text!r}")
                self._table_rows.append([run.steps, prompt, text])
            context.emit({"table": "samples", "columns": ["step", "prompt", "text"], "rows": self._table_rows})
            context.report(generate={"texts": texts, "step": run.steps})


class _InferenceInRun(Inference):
    """Decodes eagerly with a model that a run has already transformed."""

    def __init__(self, run: ManagedRun, model: nn.Module) -> None:
        # The base class's constructor is not called, since it would freeze the model and apply a recipe to it.
        self.model = model
        self.recipe = Recipe()
        self.device = run.device
        self.captures = False
        self.target = Transformed(model, None, self.recipe, run.device, [])
        self._run = run

    @contextmanager
    def running(self) -> Iterator[None]:
        was_training = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            # Compiled blocks would compile again for every length of the text.
            with self._run.in_scope(), torch.no_grad(), torch.compiler.set_stance("force_eager"):
                yield
        finally:
            for module, training in was_training.items():
                module.training = training
