"""Reducers compress what replicas send to each other. One family of methods a file."""
