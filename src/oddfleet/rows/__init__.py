"""Batches and losses: splitting rows, and putting their results together again."""
