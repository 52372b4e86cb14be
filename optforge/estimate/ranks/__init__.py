"""Simulated ranks, which play a trace as each back end would run it.

A trace is of one micro-batch on one device. A simulated rank replays it on a clock and a ledger of memory, and adds
what its back end would: shards, buckets, gathered copies and collectives. It takes its decisions from
parallel/policy.py, as the real back end does. tests/estimate/test_ranks_against_real.py holds the two together.
"""
