"""What the data holds, in words and in figures."""

import shlex
import warnings
from typing import Any

from optforge.data.mixing import Mixed
from optforge.data.notes import Notes
from optforge.data.samples import Counts, Samples, length_advice
from optforge.data.streaming import Streamed
from optforge.data.tokens.packing import PackedRows
from optforge.interface import Interface
from optforge.recipe.data import DataSettings

_TOO_LONG = "nothing to learn is within seq_len"


def short_form(train: Samples | None, validation: Samples | None) -> list[str]:
    parts = (("training", train), ("validation", validation))
    lines = ["Data: " + ", ".join(_many(len(samples), f"{name} sample") for name, samples in parts if samples)]
    if isinstance(train, Mixed):
        lines.append("  mixed: " + ", ".join(f"{name} {share:.0%}" for name, share in train.shares.items()))
    if _is_streamed(train):
        return [f"Data: streamed, with {_many(len(validation or ()), 'validation sample')}", *lines[1:]]
    if isinstance(train, PackedRows):
        lines[0] = lines[0].replace("training sample", "training row")
        lines.append(f"  {_many(len(train.records), 'sample')} fill the rows to {train.fullness:.1%}")
    for counts in _wholes(train, validation):
        told = [_many(counts.records, "record")] if counts.records and counts.lengths else []
        told.append(_tokens(counts))
        told += [f"{count:,} {what}" for what, count in (("cut", counts.cut), ("left out", _left_out(counts))) if count]
        lines.append(f"  {counts.name}: {', '.join(told)}")
    return lines


def long_form(counts: Counts, seq_len: int) -> list[str]:
    rows = [("records" if counts.lengths else "documents", f"{counts.records:,}")] if counts.records else []
    rows += [("samples", f"{counts.samples:,}"), ("tokens", _tokens(counts))]
    if counts.lengths:
        rows.append(("lengths", ", ".join(f"{name} {length:,}" for name, length in counts.lengths.items())))
        lost = f" to seq_len={seq_len}, by {_many(counts.cut_tokens, 'token')} in all" if counts.cut else ""
        rows.append(("cut", f"{counts.cut:,}{lost}"))
    else:
        rows.append(("cut", f"the last {_many(counts.cut_tokens, 'token')}, too few for a window of {seq_len}"))
    rows.append(("left out", f"{_left_out(counts):,}"))
    rows += [("", f"{counts.too_long:,}: {_TOO_LONG}={seq_len}")] if counts.too_long else []
    rows += [("", f"{count:,}: {reason} (first: {where})") for reason, (count, where) in counts.notes.left_out.items()]
    if unused := counts.notes.unused:
        rows.append(("not used", ", ".join(f"{name!r} in {count:,}" for name, (count, _) in unused.items())))
    return [counts.name, *(f"  {name:<11}{text}" for name, text in rows)]


def figures(train: Samples | None, validation: Samples | None) -> dict[str, Any]:
    """For results.json."""
    sizes: dict[str, Any] = {"train_samples": len(train or ()), "val_samples": len(validation or ())}
    sizes |= {"packed_samples": len(train.records), "fullness": train.fullness} if isinstance(train, PackedRows) else {}
    sizes |= {"train_samples": None} if _is_streamed(train) else {}
    return sizes | {"sources": [figures_of(counts) for counts in _wholes(train, validation)]}


def figures_of(counts: Counts) -> dict[str, Any]:
    left_out = {reason: count for reason, (count, _) in counts.notes.left_out.items()}
    left_out |= {_TOO_LONG: counts.too_long} if counts.too_long else {}
    plain = {key: value for key, value in vars(counts).items() if key not in ("notes", "too_long", "first_cut")}
    return plain | {"left_out": left_out, "unused_fields": list(counts.notes.unused)}


def warn_of_notes(
    train: Samples | None, validation: Samples | None, settings: DataSettings, interface: Interface
) -> None:
    seq_len = max(part.seq_len for part in (train, validation) if part)
    for text in dict(notes_told(_wholes(train, validation), seq_len, settings, interface)).values():
        warnings.warn(text, stacklevel=3)


def notes_told(
    wholes: list[Counts], seq_len: int, settings: DataSettings, interface: Interface
) -> list[tuple[str, str]]:
    """Each subject once, however many records and splits have it, with its text."""
    notes, told = Notes(), []
    for counts in wholes:
        notes.add(counts.notes)
        if counts.cut or counts.too_long:
            so_far = " of those read so far" if settings.streaming else ""
            advice = length_advice(counts.lengths["longest"], seq_len, interface)
            text = (
                f"{counts.name}: {counts.cut} record(s){so_far} are cut to seq_len={seq_len}, and {counts.too_long} "
                f"are left out because nothing to learn remains. {advice} The first is {counts.first_cut}."
            )
            told.append((counts.name, text))
    told += [(why, f"{where}: left out{_and_more(n)}, since {why}.") for why, (n, where) in notes.left_out.items()]
    if notes.unused:
        answered = interface.objective == "classification" or any(counts.lengths for counts in wholes)
        told.append((str(sorted(notes.unused)), _unused(notes, settings, answered)))
    for remark, (count, where) in notes.remarks.items():
        told.append((remark, f"{where}{_and_more(count)}: {remark}" if where else f"{wholes[0].name}: {remark}"))
    return told


def _unused(notes: Notes, settings: DataSettings, answered: bool) -> str:
    names = list(notes.unused)[:20]

    def setting(key: str) -> str:
        listed = (n if n.isascii() and n.isidentifier() else repr(n) for n in (*getattr(settings, key), *names))
        text = f"data.{key}=[{','.join(listed)}]"
        return shlex.quote(text) if "'" in text or '"' in text else text

    found = ", ".join(f"{name!r} ({_many(notes.unused[name][0], 'record')})" for name in names)
    as_answer = "" if answered else " data.target_field learns a field as the answer."
    return (
        f"{notes.unused[names[0]][1]}: text that is neither learned nor shown: {found}. {setting('context_fields')} "
        f"shows it to the model, and {setting('ignore_fields')} ends this warning.{as_answer}"
    )


def _wholes(*parts: Samples | None) -> list[Counts]:
    each = [one for part in parts if part for one in (part.parts.values() if isinstance(part, Mixed) else [part])]
    return list({id(part.counts): part.counts for part in each if part.counts}.values())


def _is_streamed(samples: Samples | None) -> bool:
    return isinstance(next(iter(samples.parts.values())) if isinstance(samples, Mixed) else samples, Streamed)


def _left_out(counts: Counts) -> int:
    return counts.too_long + sum(count for count, _ in counts.notes.left_out.values())


def _tokens(counts: Counts) -> str:
    learned = counts.learned_tokens
    share = "" if learned is None else f", {learned:,} learned ({learned / counts.tokens:.0%})"
    return f"{counts.tokens:,} real tokens{share}"


def _many(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def _and_more(count: int) -> str:
    return f" (and {count - 1:,} more)" if count > 1 else ""
