"""Reads a published transformers model's files one weight at a time, whatever their names, layout and number format.

Read weights.py first. quantized.py undoes a quantization, with one file for each format, and private_conversion.py
runs the renames and merges of transformers.
"""
