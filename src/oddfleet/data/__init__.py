"""Feeding each rank its own rows of a dataset."""
