"""A model's parameters, optimizer state and averages as shards, and their update."""
