"""Layers that mix positions without transformers' attention functions, on rows of several records. Read mixers.py."""
