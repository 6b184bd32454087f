"""Measuring devices, links and the user's model."""
