"""From a job's data settings to its training and validation set."""

from optforge.data.builder import Builder, Lengths, Splits
from optforge.data.custom import load_custom
from optforge.data.mixing import Mixed
from optforge.data.pipeline import DataMethod
from optforge.data.samples import Collator, hold_out
from optforge.data.summary import warn_of_notes
from optforge.data.survey import TEXT_OBJECTIVES
from optforge.data.synthetic import Synthetic
from optforge.data.tokens.packing import PackedRows
from optforge.data.windows import Windows
from optforge.errors import RecipeError
from optforge.interface import Interface
from optforge.recipe.data import DataSettings, sources_of
from optforge.recipe.defaults import WITHOUT_A_FILE
from optforge.recipe.limits import LONGEST_SEQUENCE

# The length of a packed row under seq_len=auto. A cached row grows to the longest record, and a streamed one cannot.
_PACKED_ROW = 1024
_STREAMED_ROW = 8192
_SYNTHETIC_VALIDATION_SAMPLES = 256
# The kinds of data, besides synthetic and custom, on which a model trains that does not learn text.
_KINDS_BY_OBJECTIVE = {"classification": ("text", "hf"), "image": ("hf",), "image_text": ()}


def build_data(
    settings: DataSettings, interface: Interface, seq_len: int | None, seed: int, method: DataMethod
) -> Splits:
    """Builds a job's datasets, and warns of whatever in the data is cut, left out or not used.

    Args:
        settings: The job's `data.*`.
        interface: What the model takes.
        seq_len: The most tokens in a sample. With None, a record is cut only at the model's context, and the
            datasets' own `seq_len` says what they need.
        seed: The seed of random samples, of masking and of a stream's shuffles.
        method: What says how a record is encoded, and how samples are collated.
    """
    settings, interface = method.for_data(settings, interface)
    lengths = _lengths_for(seq_len, interface, settings)
    if settings.kind == "custom":
        return Splits(*load_custom(settings, lengths.window))
    _check_fit(settings, interface, lengths.window)
    if settings.pack and not method.can_pack:
        raise RecipeError("This method's samples cannot be packed into rows. Use data.pack=false.")
    if settings.mix:
        return _mixed(settings, interface, method, lengths, seed)
    if settings.kind == "synthetic":
        train = Synthetic(settings.samples, interface, method, lengths.window, seed=(seed, 0))
        validation = Synthetic(_SYNTHETIC_VALIDATION_SAMPLES, interface, method, lengths.window, seed=(seed, 1))
        return Splits(train, validation)
    splits = _read(settings, interface, method, lengths, seed)
    return _packed(splits, settings, interface, lengths.window)


def _lengths_for(seq_len: int | None, interface: Interface, settings: DataSettings) -> Lengths:
    if seq_len is not None:
        return Lengths(window=seq_len, record=seq_len)
    context = interface.context or LONGEST_SEQUENCE
    if settings.pack and settings.streaming:  # A row's length is needed before any record is read.
        row = min(context, _STREAMED_ROW)
        return Lengths(window=row, record=row)
    window = _PACKED_ROW if settings.pack else WITHOUT_A_FILE["seq_len"]
    return Lengths(window=min(context, window), record=context, is_auto=True)


def _read(settings: DataSettings, interface: Interface, method: DataMethod, lengths: Lengths, seed: int) -> Splits:
    train, validation = Builder(settings, interface, method, lengths, seed).build()
    warn_of_notes(train, validation, settings, interface)
    if train is not None and validation is None and not settings.streaming:
        train, validation = hold_out(train, settings.val_fraction, shuffle=not isinstance(train, Windows))
    return Splits(*(samples and method.arrange(samples, lengths.record) for samples in (train, validation)))


def _packed(splits: Splits, settings: DataSettings, interface: Interface, least_length: int) -> Splits:
    """Packs the training set if the settings ask for it. A stream packs as it reads."""
    if splits.train is None or not settings.pack or settings.streaming:
        return splits
    return splits._replace(train=PackedRows(splits.train, interface, max(least_length, splits.train.seq_len)))


def _mixed(settings: DataSettings, interface: Interface, method: DataMethod, lengths: Lengths, seed: int) -> Splits:
    if interface.objective not in TEXT_OBJECTIVES:
        raise RecipeError("data.mix is for a model that learns text. For a classifier, join the files.")
    sources = sources_of(settings)
    splits_by_name = {
        name: _read(source.settings, interface, method, lengths, seed) for name, source in sources.items()
    }
    seq_len = max(lengths.window, *(part.seq_len for splits in splits_by_name.values() for part in splits if part))

    train_parts = {}
    validation_parts = {}
    for name, splits in splits_by_name.items():
        if splits.train and splits.train.facts.answers:  # Running text fills its rows already.
            splits = _packed(splits, settings, interface, seq_len)
        if splits.train:
            train_parts[name] = splits.train
        if splits.validation:
            validation_parts[name] = splits.validation

    weights = {name: source.weight for name, source in sources.items()}
    collator = Collator(method.collate, interface)
    return Splits(
        Mixed(train_parts, weights, collator, seq_len) if train_parts else None,
        Mixed(validation_parts, weights, collator, seq_len) if validation_parts else None,
    )


def _check_fit(settings: DataSettings, interface: Interface, seq_len: int) -> None:
    if interface.objective == "custom":
        raise RecipeError(
            f"data={settings.kind} has to know what the model takes. Set model.head=causal or classification, or "
            "bring the data too with data=custom."
        )
    if interface.context is not None and seq_len > interface.context:
        raise RecipeError(
            f"seq_len={seq_len} is past the model's context of {interface.context} tokens. "
            f"Use seq_len={interface.context} or less."
        )
    if interface.objective in _KINDS_BY_OBJECTIVE:
        usable = ("synthetic", *_KINDS_BY_OBJECTIVE[interface.objective])
        if settings.kind not in usable:
            choices = ", ".join(f"data={kind}" for kind in usable)
            raise RecipeError(
                f"data={settings.kind} is plain text, which this model does not train on. Use {choices} or data=custom."
            )
