"""The sweep over every architecture of transformers. Read sweep.py first."""
