"""Renders a conversation with a chat template, and finds the parts of the text that are learned.

`renderer.ChatRenderer` is the way in. For each conversation it takes three steps, each of which has a file:

1. template.py fits the template to the conversation, so that tools or a system prompt are not silently dropped.
2. turns.py renders the chat and finds the assistant's turns in it, by the marks of marks.py and with what
   turn_format.py has found out about the template.
3. openings.py makes each answer begin as the generation prompt of a reasoning model does.

Everything here works on characters. tokens/ then gives a label to each token that lies in a learned span.
"""
