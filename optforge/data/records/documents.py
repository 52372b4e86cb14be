"""From a record of running text to its document."""

from optforge.data.notes import Notes
from optforge.data.read.record import Record
from optforge.data.records.columns import Columns
from optforge.data.records.fields import Fields
from optforge.data.records.loss_flags import is_to_be_learned
from optforge.recipe.data import DataSettings


def read_document(record: Record, columns: Columns, settings: DataSettings, objective: str, notes: Notes) -> str | None:
    """Returns a record's text after any `data.context_fields`, or None for a record that is left out."""
    fields = Fields(record, settings.ignore_fields)
    text = "\n\n".join([*fields.texts(*settings.context_fields), fields.text(columns.source)])
    if not text:
        notes.leave_out("its text is empty", record.where)
        return None
    # A masked model learns the language of a text, whatever a label says of it.
    if objective != "masked" and not is_to_be_learned(fields, settings, notes, has_answer=False):
        return None
    fields.note_unused(notes, [text])
    notes.check_accents(text, record.where)
    return text
