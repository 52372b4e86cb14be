"""From text to tokens and labels."""
