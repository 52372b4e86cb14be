"""One file for each group of a recipe: what is known of it without torch."""
