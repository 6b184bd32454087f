"""The loss as a graph, for the layouts that cut it."""
