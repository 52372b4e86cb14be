"""Infers the count of a user's loss that states none, by reading the loss's autograd graph.

Nothing here is imported for a loss that states its count, as all built-in ones do. So a change in torch's private
autograd nodes can break only this inference, and `count_fn` is always a way around it.

- inference.py is the entry point, which the normalizer calls.
- private_autograd.py reads a graph as a sum of the `Term`s of terms.py. private_nodes.py reads single nodes.
- readings.py says whether a term is a mean or a sum, and term_counts.py computes its count and its value.
- rule.py turns the terms of each micro-batch into the shares that losses/counts.py weights.
- checks.py and probe.py find and test the rule in the first updates, by calling the loss in sandbox.py.
"""
