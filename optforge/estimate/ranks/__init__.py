"""Simulated ranks, which play a trace as each back end would run it."""
