"""Pieces of parameters, and what is done to them whatever the layout."""
