"""Syncs make the replicas of a shard agree."""
