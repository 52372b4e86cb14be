"""scripts/sweep_architectures: holds every causal and image-text architecture of transformers to a plain loop.

shrinking.py builds an architecture, checks.py trains it, and table.py writes the page that users look their model up
in. Each architecture gets a process of its own, so that a crash or a leftover cannot reach the next one.
"""

import argparse
import contextlib
import functools
import gc
import io
import multiprocessing
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch
import transformers

from benchmarks.architectures import plain_loop, shrinking
from benchmarks.architectures.checks import Checks, Refused
from benchmarks.architectures.table import CHECKS, Outcome, Row, page, summary
from optforge.models.tokenizer import load_tokenizer
from optforge.runtime.devices import usable_cores

_UNPADDED = {"yes": "unpadded", "by record": "by record", "no": "padded"}


def check_architecture(model_type: str, checks: list[str]) -> Row:
    """Builds one architecture and runs `checks` on it."""
    torch.set_num_threads(1)
    row = _empty_row(model_type)
    console = io.StringIO()
    with (
        tempfile.TemporaryDirectory() as name,
        contextlib.redirect_stdout(console),
        contextlib.redirect_stderr(console),
    ):
        scratch = Path(name)
        try:
            _publish(model_type, scratch / "model")
        except Exception as error:
            row.not_built = f"{type(error).__name__}: {error}"
            return row

        checker = Checks(scratch / "model", shrinking.auto_class(model_type), scratch)
        for check in checks:
            try:
                applied = getattr(checker, check)()
            except Refused as refusal:
                row.outcomes[check] = Outcome("refused", str(refusal).replace(f"{scratch}/", ""))
            except Exception:
                row.outcomes[check] = Outcome("FAILS", traceback.format_exc())
            else:
                row.outcomes[check] = Outcome("exact")
                row.fusions.update(applied["fusions"])
                if check == "default" and "unpad" in applied["fusions"]:
                    row.unpadded = "by record" if "varlen_attention" in applied.get("not_fused", {}) else "yes"
    return row


def _publish(model_type: str, folder: Path) -> None:
    """Saves the shrunk model with a tokenizer. It raises if transformers alone cannot load it and train it on text."""
    if model_type in shrinking.IMAGE_TEXT and shrinking.shrunk_config(model_type).is_encoder_decoder:
        raise ValueError("It is an encoder-decoder, and the plain loop is for causal models.")
    shrinking.shrunk_model(model_type).save_pretrained(folder)
    load_tokenizer(None).with_template(plain_loop.TEMPLATE).save(folder)
    model, report = shrinking.auto_class(model_type).from_pretrained(folder, output_loading_info=True)
    if report["unexpected_keys"] and report["missing_keys"]:
        raise ValueError("transformers does not load the weights that it has saved for this type.")
    logits, _ = plain_loop.answer_logits(model.train(), plain_loop.RECORDS[0])
    logits.sum().backward()


def _check_apart(model_type: str, checks: list[str]) -> Row:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        try:
            return process.submit(check_architecture, model_type, checks).result()
        except BrokenProcessPool:
            row = _empty_row(model_type)
            row.outcomes = dict.fromkeys(checks, Outcome("FAILS", "The process was killed."))
            return row


def _empty_row(model_type: str) -> Row:
    return Row(model_type, model_type in shrinking.CAUSAL, model_type in shrinking.IMAGE_TEXT)


def _print_row(row: Row, verbose: bool) -> None:
    if row.not_built:
        print(f"{row.model_type}: not built. {row.not_built.splitlines()[0]}", flush=True)
        return
    findings = [f"{check} {outcome.kind}" for check, outcome in row.outcomes.items()]
    if "default exact" in findings:  # Only that check shows whether the model is unpadded.
        findings.insert(0, _UNPADDED[row.unpadded])
    print(f"{row.model_type}: {', '.join(findings)}", flush=True)
    for check, outcome in row.outcomes.items():
        if outcome.detail:
            print(f"  {check}: {outcome.detail if verbose else outcome.last_line()}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("sweep_architectures", description=__doc__.splitlines()[0].partition(": ")[2])
    parser.add_argument("model_types", nargs="*", help="the model_type of a config.json; by default all")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--processes", type=int, default=usable_cores())
    parser.add_argument("--page", type=Path, help="writes the table here, as in docs/architectures.md")
    parser.add_argument("--verbose", action="store_true", help="prints the traceback of each failure")
    options = parser.parse_args()
    for model_type in options.model_types:
        if model_type not in shrinking.ARCHITECTURES:
            parser.error(f"transformers {transformers.__version__} has no causal or image-text type '{model_type}'")
    if options.page and (options.model_types or len(set(options.checks)) < len(CHECKS)):
        parser.error("--page needs every architecture and every check")

    # The forked processes inherit the imports and the composed configs of this first run.
    if len(options.model_types) != 1:
        check_architecture("llama", options.checks)
    gc.freeze()

    rows = []
    check = functools.partial(_check_apart, checks=options.checks)
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("fork")) as workers:
        for row in workers.map(check, options.model_types or shrinking.ARCHITECTURES):
            _print_row(row, options.verbose)
            rows.append(row)
    print(f"\n{summary(rows)}")
    if options.page:
        options.page.write_text(page(rows), encoding="utf-8")
    raise SystemExit(any(row.fails for row in rows))


if __name__ == "__main__":
    main()
