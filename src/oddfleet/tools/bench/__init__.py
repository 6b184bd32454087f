"""Timing oddfleet beside PyTorch's own strategies."""
