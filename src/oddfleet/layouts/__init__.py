"""Layouts decide which rank holds which shards, and turn a batch into their gradients."""
