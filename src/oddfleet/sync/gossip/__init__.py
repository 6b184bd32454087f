"""Gossip: each rank steps its own model, and mixes it with those of its neighbours. One method a file."""
