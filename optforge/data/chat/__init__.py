"""Chat templates, and which parts of a rendered chat are learned."""
