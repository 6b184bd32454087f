"""Layouts decide which rank holds which pieces, and turn a batch into their gradients."""
