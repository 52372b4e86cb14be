"""fusion.unpad: a batch runs without its padding, and packed records do not see each other. Start with unpadding.py."""
