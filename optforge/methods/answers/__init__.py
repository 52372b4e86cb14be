"""What the methods share that compare two answers to one prompt: `dpo`, `kto` and `reward`.

- records.py reads pairs and verdicts from every form of preference data.
- batches.py lays two answers out as two rows, and has the base class of the losses on those.
- with_reference.py has the base classes of the methods and losses that need a reference model.
"""
