"""Context parallelism: each rank holds a part of each sequence."""
