"""From a record of any common form to a conversation, a document or a labelled text.

columns.py decides from a source's first record which of the three it holds. For a conversation, forms.py rewrites the
records of other tools, and conversation.py then reads the result with the help of messages.py and loss_flags.py.
"""
