"""Options, errors and the schemas of files. Nothing here imports torch."""
