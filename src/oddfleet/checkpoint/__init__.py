"""Storing shards: checkpoints, state dicts and exported weights."""
