"""The `data` layout: every rank holds the whole model, and takes its share of the samples."""
