"""This machine, without torch: its disk, oddfleet's caches on it, and its memory and cores."""
