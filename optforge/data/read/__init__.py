"""From files to records, and to pieces of plain text.

find_sources.py turns `data.path` into a `Source` for each split, and source.py reads a source from its start or from a
position. Each format has a file of its own, and all of them get their bytes and text from files.py.
"""
