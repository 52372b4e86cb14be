"""apply_recipe and the Run that it returns."""
