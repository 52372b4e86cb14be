# Supervised training: on running text, on the answers of prompts and chats, or on labelled texts.
kind: sft  # the name of its file in optforge/methods/; any further keys are the fields of that file's class
