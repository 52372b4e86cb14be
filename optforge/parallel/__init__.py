"""The mesh, and the parallelisms that compose on it."""
