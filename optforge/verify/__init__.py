"""Checks that a recipe trains a model as a plain fp32 loop does.

`verdict.py` is the entry point. The same `Trials` (trials.py) are trained for a few steps under the recipe
(recipe_loop.py) and as a plain loop (plain_loop.py). `differences.py` measures how far the two outcomes are apart, and
`judge.py` decides which plain loop to compare with and how much rounding to allow.
"""
