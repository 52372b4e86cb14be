"""The fusion group."""
