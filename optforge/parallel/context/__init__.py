"""Context parallelism: each rank holds a chunk of each sequence. Start with ulysses.py."""
