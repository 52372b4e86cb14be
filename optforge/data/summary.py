"""What the data holds, in words for the console and in figures for results.json."""

import shlex
import warnings
from collections.abc import Sequence
from typing import Any

from optforge.data.mixing import Mixed, parts_of
from optforge.data.notes import Notes
from optforge.data.samples import Samples
from optforge.data.stats import Counts, length_advice
from optforge.data.stream.samples import StreamedSamples
from optforge.data.tokens.packing import PackedRows
from optforge.interface import Interface
from optforge.recipe.data import DataSettings

_TOO_LONG = "nothing to learn is within seq_len"
_MOST_FIELDS_NAMED = 20


def headline(train: Samples | None, validation: Samples | None) -> list[str]:
    """Returns the line with the size of each split, and for a mix or packed rows one more that describes them."""
    if _is_streamed(train):
        sizes = f"streamed, with {_counted(len(validation or ()), 'validation sample')}"
    else:
        listed = []
        if train:
            listed.append(_counted(len(train), "training row" if isinstance(train, PackedRows) else "training sample"))
        if validation:
            listed.append(_counted(len(validation), "validation sample"))
        sizes = ", ".join(listed)

    lines = [f"Data: {sizes}"]
    if isinstance(train, Mixed):
        lines.append("  mixed: " + ", ".join(f"{name} {share:.0%}" for name, share in train.shares.items()))
    if isinstance(train, PackedRows):
        lines.append(f"  {_counted(len(train.records), 'sample')} fill the rows to {train.fullness:.1%}")
    return lines


def short_form(train: Samples | None, validation: Samples | None) -> list[str]:
    """Returns the lines that a job prints as it starts: the headline, and one for each source that has been read."""
    lines = headline(train, validation)
    if _is_streamed(train):
        return lines
    for counts in _counts_of_sources(train, validation):
        listed = [_counted(counts.records, "record")] if counts.records and counts.lengths else []
        listed.append(_tokens(counts))
        if counts.cut:
            listed.append(f"{counts.cut:,} cut")
        if counts.left_out:
            listed.append(f"{counts.left_out:,} left out")
        lines.append(f"  {counts.name}: {', '.join(listed)}")
    return lines


def long_form(counts: Counts, seq_len: int) -> list[str]:
    """Returns the table that `task=inspect` prints for one source."""
    rows = []
    if counts.records:
        rows.append(("records" if counts.lengths else "documents", f"{counts.records:,}"))
    rows.append(("samples", f"{counts.samples:,}"))
    rows.append(("tokens", _tokens(counts)))
    cut_tokens = _counted(counts.cut_tokens, "token")
    if counts.lengths:
        rows.append(("lengths", ", ".join(f"{name} {length:,}" for name, length in counts.lengths.items())))
        by_how_much = f" to seq_len={seq_len}, by {cut_tokens} in all" if counts.cut else ""
        rows.append(("cut", f"{counts.cut:,}{by_how_much}"))
    else:
        rows.append(("cut", f"the last {cut_tokens}, too few for a window of {seq_len}"))

    rows.append(("left out", f"{counts.left_out:,}"))
    if counts.too_long:
        rows.append(("", f"{counts.too_long:,}: {_TOO_LONG}={seq_len}"))
    for reason, found in counts.notes.left_out.items():
        rows.append(("", f"{found.times:,}: {reason} (first: {found.first})"))
    if counts.notes.unused:
        rows.append(
            ("not used", ", ".join(f"{name!r} in {found.times:,}" for name, found in counts.notes.unused.items()))
        )
    return [counts.name, *(f"  {label:<11}{text}" for label, text in rows)]


def figures(train: Samples | None, validation: Samples | None) -> dict[str, Any]:
    """Returns what results.json has under `data`."""
    result: dict[str, Any] = {
        "train_samples": None if _is_streamed(train) else len(train or ()),
        "val_samples": len(validation or ()),
    }
    if isinstance(train, PackedRows):
        result["packed_samples"] = len(train.records)
        result["fullness"] = train.fullness
    result["sources"] = [figures_of(counts) for counts in _counts_of_sources(train, validation)]
    return result


def figures_of(counts: Counts) -> dict[str, Any]:
    """Returns the entry of one source in results.json."""
    left_out = {reason: found.times for reason, found in counts.notes.left_out.items()}
    if counts.too_long:
        left_out[_TOO_LONG] = counts.too_long
    plain = {key: value for key, value in vars(counts).items() if key not in ("notes", "too_long", "first_cut")}
    return plain | {"left_out": left_out, "unused_fields": list(counts.notes.unused)}


def warn_of_notes(
    train: Samples | None, validation: Samples | None, settings: DataSettings, interface: Interface
) -> None:
    """Warns of everything in the data that is cut, left out, not used or doubtful."""
    seq_len = max(part.seq_len for part in (train, validation) if part)
    for text in warnings_by_subject(_counts_of_sources(train, validation), seq_len, settings, interface).values():
        warnings.warn(text, stacklevel=3)


def warnings_by_subject(
    sources: Sequence[Counts], seq_len: int, settings: DataSettings, interface: Interface
) -> dict[str, str]:
    """Returns one warning for each subject, however many records and splits have it.

    A stream finds more as it is read, and tells each subject only the first time.
    """
    told = {}
    notes = Notes()
    for counts in sources:
        notes.add(counts.notes)
        if counts.cut or counts.too_long:
            so_far = " of those read so far" if settings.streaming else ""
            advice = length_advice(counts.lengths["longest"], seq_len, interface)
            told[counts.name] = (
                f"{counts.name}: {counts.cut} record(s){so_far} are cut to seq_len={seq_len}, and {counts.too_long} "
                f"are left out because nothing to learn remains. {advice} The first is {counts.first_cut}."
            )
    for reason, found in notes.left_out.items():
        told[reason] = f"{found.first}: left out{_and_more(found.times)}, since {reason}."
    if notes.unused:
        has_target = interface.objective == "classification" or any(counts.lengths for counts in sources)
        told[str(sorted(notes.unused))] = _unused_fields_warning(notes, settings, has_target)
    for remark, found in notes.remarks.items():
        where = f"{found.first}{_and_more(found.times)}" if found.first else sources[0].name
        told[remark] = f"{where}: {remark}"
    return told


def _unused_fields_warning(notes: Notes, settings: DataSettings, has_target: bool) -> str:
    names = list(notes.unused)[:_MOST_FIELDS_NAMED]
    found = ", ".join(f"{name!r} ({_counted(notes.unused[name].times, 'record')})" for name in names)
    to_show = _override("data.context_fields", [*settings.context_fields, *names])
    to_ignore = _override("data.ignore_fields", [*settings.ignore_fields, *names])
    to_learn = "" if has_target else " data.target_field learns a field as the answer."
    return (
        f"{notes.unused[names[0]].first}: text that is neither learned nor shown: {found}. {to_show} "
        f"shows it to the model, and {to_ignore} ends this warning.{to_learn}"
    )


def _override(key: str, names: Sequence[str]) -> str:
    """Writes a list of names so that it can be pasted into a shell."""
    listed = [name if name.isascii() and name.isidentifier() else repr(name) for name in names]
    text = f"{key}=[{','.join(listed)}]"
    return shlex.quote(text) if "'" in text or '"' in text else text


def _counts_of_sources(*splits: Samples | None) -> list[Counts]:
    """Samples that are held out share their source's counts with the training set, and those are listed once."""
    found: dict[int, Counts] = {}
    for split in filter(None, splits):
        for part in parts_of(split).values():
            if part.counts:
                found[id(part.counts)] = part.counts
    return list(found.values())


def _is_streamed(samples: Samples | None) -> bool:
    return samples is not None and any(isinstance(part, StreamedSamples) for part in parts_of(samples).values())


def _tokens(counts: Counts) -> str:
    learned = counts.learned_tokens
    share = "" if learned is None else f", {learned:,} learned ({learned / counts.tokens:.0%})"
    return f"{counts.tokens:,} real tokens{share}"


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"


def _and_more(count: int) -> str:
    return f" (and {count - 1:,} more)" if count > 1 else ""
