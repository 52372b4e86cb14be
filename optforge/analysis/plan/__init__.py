"""Finds the best recipe for a workload, from estimates."""
