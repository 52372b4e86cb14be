"""Datasets, which know nothing of recipes. `splits.build_data` is the way in.

Text and records take one route, which pipeline.py puts together:

    read/       files                 ->  records, and pieces of plain text
    records/    a record              ->  a conversation, a document or a labelled text
    chat/       a conversation        ->  its text, with the spans that are learned
    tokens/     text and spans        ->  a `Sample` of token ids and labels, or the tokens of running text

cache.py runs that pipeline once over a whole source and stores its output. stream/ runs the same pipeline while the
model trains, and stores nothing. The job's method (see optforge/methods/) says which samples a record gives, and how
samples become a batch.
"""
