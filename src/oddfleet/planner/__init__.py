"""Choosing a plan from measurements. Nothing here communicates."""
