"""The last resort of unpadding: the whole decoder is given its records apart.

Some decoders cannot run on a row of several records, whatever their layers are told. They build their position bias
from the 2D mask, or share compressed keys between their layers. Such a decoder runs as it is, once for each group of
records of a similar length (records.py).

Each block is then called several times, and how often depends on the batch. So this does not suit ranks that have to
gather a block's weights together.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from optforge.runtime.trees import tensors_in
from optforge.techniques.mixers.apart import as_arguments, call_with, join_outputs, split_arguments
from optforge.techniques.mixers.records import Regrouping, group_records, padding_worth_a_call


def call_by_record(
    decoder: Callable[..., Any], arguments: Mapping[str, Any], starts: np.ndarray, lengths: np.ndarray
) -> Any:
    """Returns what `decoder(**arguments)` gives if each record is alone. Outputs outside the records mean nothing.

    Args:
        decoder: The plain decoder.
        arguments: Its arguments, with `input_ids` or `inputs_embeds`, and a 2D `attention_mask` or none.
        starts: The offset of each record in the flattened rows.
        lengths: The number of its tokens.
    """
    tokens = arguments["input_ids"] if "input_ids" in arguments else arguments["inputs_embeds"]
    rows, length = tokens.shape[:2]
    groups = group_records(np.asarray(starts), np.asarray(lengths), padding_worth_a_call(tokens.device))
    regrouping = Regrouping(groups, (rows, length), tokens.device)

    outputs = []
    calls = split_arguments(as_arguments((), dict(arguments)), regrouping)
    for call, group, is_real in zip(calls, groups, regrouping.padding_masks(), strict=True):
        if not group.real.all():
            given = call.get("attention_mask")
            call["attention_mask"] = is_real if given is None else given * is_real
        outputs.append(call_with(decoder, call))
    joined = join_outputs(outputs, regrouping)
    if _count_hidden_states(joined) < _count_hidden_states(outputs[0]):  # ProphetNet has several for each token.
        raise ValueError("The decoder gives hidden states that are not one for each token.")
    return joined


def _count_hidden_states(output: Any) -> int:
    return sum(tensor.ndim == 3 for tensor in tensors_in(output))
