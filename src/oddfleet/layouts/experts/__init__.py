"""The `experts` layout: each expert lives on one rank, tokens travel to it, and the dense rest is data parallel."""
