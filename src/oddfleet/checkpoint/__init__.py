"""Storing pieces: checkpoints, state dicts and exported weights."""
