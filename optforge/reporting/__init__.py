"""results.json, the console and W&B."""
