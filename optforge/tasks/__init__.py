"""One file for each task=, and what they share."""
