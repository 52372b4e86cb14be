"""Splits batches into micro-batches, counts their labels, and cuts and joins model outputs by rows."""
