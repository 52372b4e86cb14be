"""From a record of any form to a conversation or a labelled text."""
