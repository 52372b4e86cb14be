"""The fusion group: speed-ups that keep the maths."""
