"""Choosing a plan from measurements, and keeping it right as they change."""
