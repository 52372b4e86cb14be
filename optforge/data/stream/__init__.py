"""`data.streaming`: samples that are read and tokenized as the training needs them.

Every rank reads the same source in blocks of `data.shuffle_buffer` units (records, or pieces of plain text), and
shuffles each block in the same way. The units are then dealt out like cards, and a rank tokenizes only its own:

    block 0, as read    a b c d e        block 1    f g h i j
    shuffled            d a e b c                   h j f i g
    rank                0 1 0 1 0                   1 0 1 0 1

A rank tokenizes a handful of units at a time, which is about 32 rows, so that it has enough to pack. Its position is
the start of a handful and the number of samples taken from it. A checkpoint therefore holds no records: a resumed job
reads that block again, and tokenizes that handful again.
"""
