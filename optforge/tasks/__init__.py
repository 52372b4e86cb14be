"""One file for each value of `task=`.

Each has a `run_task(context)`, which the launcher calls on every rank. A task prints through `context.say`, and adds to
results.json through `context.report`. Only `task=compare` differs: it needs no ranks, and runs in the launcher itself.
"""
