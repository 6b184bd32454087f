"""Choosing a plan and the shares from measurements. It returns data, and runs nothing."""
