"""Batches and losses: loading and splitting samples, and putting their results together again."""
