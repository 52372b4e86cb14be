"""The results of the sweep, and the page that is made of them."""

import textwrap
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import transformers

from benchmarks.architectures.shrinking import WINDOW

CHECKS = ("default", "packed", "qlora")
_FUSIONS = ("vocab_loss", "norm", "rotary", "gated_mlp", "lora", "experts")
_PAGE_WIDTH = 140
# The page gives a cause only while that architecture fails.
_KNOWN_CAUSES = {
    "prophetnet": "its logits change with the padding in transformers itself. It gives the update of a plain loop on "
    "the same padded batch.",
}


class Outcome(NamedTuple):
    """How one check ended. `detail` is the cause of a refusal, or the traceback of a failure."""

    kind: Literal["exact", "refused", "FAILS"]
    detail: str = ""

    def last_line(self) -> str:
        """Returns the line of `detail` that says what went wrong."""
        return self.detail.strip().splitlines()[-1]


@dataclass
class Row:
    """One architecture's results. `not_built` is the error of transformers, if it could not train the model itself."""

    model_type: str
    is_causal: bool
    takes_images: bool
    not_built: str = ""
    unpadded: Literal["yes", "by record", "no"] = "no"
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    fusions: set[str] = field(default_factory=set)

    @property
    def fails(self) -> bool:
        """Whether a job crashed, or gave another result than the plain loop."""
        return any(outcome.kind == "FAILS" for outcome in self.outcomes.values())


def summary(rows: list[Row]) -> str:
    """Returns the sentences that count the results."""
    built = [row for row in rows if not row.not_built]
    sentences = []
    kinds = {
        "causal": [row for row in built if row.is_causal],
        "image-text": [row for row in built if row.takes_images],
    }
    for kind, of_kind in kinds.items():
        if of_kind:
            unpadded = sum(row.unpadded == "yes" for row in of_kind)
            by_record = sum(row.unpadded == "by record" for row in of_kind)
            share = unpadded / len(of_kind)
            sentences.append(
                f"Of {len(of_kind)} {kind} architectures, {unpadded} run unpadded ({share:.0%}), and {by_record} more "
                "run by record."
            )
    failing = sum(row.fails for row in built)
    sentences.append(f"A check fails for {failing or 'none'} of the {len(built)} architectures.")
    return " ".join(sentences)


def page(rows: list[Row]) -> str:
    """Returns docs/architectures.md."""
    paragraphs = [
        "# Supported architectures",
        "Look your model up by the `model_type` in its config.json. `scripts/sweep_architectures --page "
        f"docs/architectures.md` wrote this page, with transformers {transformers.__version__} on a CPU in fp32.",
        summary(rows),
        "The script builds each architecture from its default config, with small sizes and random weights, and saves "
        f"it. Every attention window is {WINDOW} tokens, which is shorter than a record. Three jobs then take two "
        "steps of SGD on text: one with the default recipe, one with `data.pack=true`, and one with `model.lora=8 "
        "quantization=nf4 checkpointing=full`.",
        "Each job saves a checkpoint, which is exported and then loaded by transformers or PEFT alone. A job is "
        "**exact** if its update is within 0.1% of that of a plain loop, which runs each record by itself. A job that "
        "is **refused** says why when you start it. The last column has the fusions that took effect.",
        "An unpadded model runs a batch as one row of its real tokens. One that runs **by record** has a [decoder "
        "that cannot share a row](unpadding.md#decoders-that-cannot-share-a-row), and is called several times.",
    ]
    for row in rows:
        if row.fails and row.model_type in _KNOWN_CAUSES:
            paragraphs.append(f"`{row.model_type}` fails because {_KNOWN_CAUSES[row.model_type]}")
    lines = ["| `model_type` | images | unpadded | default | packed | QLoRA | fusions |", "|---" * 7 + "|"]
    for row in rows:
        if not row.not_built:
            cells = [f"`{row.model_type}`", "yes" if row.takes_images else "", row.unpadded]
            cells += [row.outcomes[check].kind for check in CHECKS]
            cells.append(", ".join(name for name in _FUSIONS if name in row.fusions))
            lines.append(f"| {' | '.join(cells)} |")
    not_built = ", ".join(f"`{row.model_type}`" for row in rows if row.not_built)
    untested = (
        "These were not tested, because transformers itself cannot train them on text alone from their default "
        f"config. Most need an image, audio or another model in every call: {not_built}."
    )
    wrapped = [textwrap.fill(text, _PAGE_WIDTH, break_on_hyphens=False) for text in (*paragraphs, untested)]
    return "\n\n".join([*wrapped[:-1], "\n".join(lines), wrapped[-1]]) + "\n"
