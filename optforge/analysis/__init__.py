"""Questions about a recipe."""
