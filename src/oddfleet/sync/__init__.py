"""Syncs make the replicas of a piece agree."""
