"""The attention group."""
