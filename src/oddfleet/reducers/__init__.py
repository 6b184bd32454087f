"""Reducers compress what replicas send to each other. One method a file."""
