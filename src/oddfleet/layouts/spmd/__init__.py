"""The `spmd` layout: one program for all ranks, on shards of unequal size. After HAP (Zhang et al., 2024)."""
