"""The search for a program and its shard ratios: pure functions of a problem and a fleet, without torch."""
