"""Reading users' text and images, and the cache of what was read. Nothing here imports torch."""
