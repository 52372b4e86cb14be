"""The precision group."""
