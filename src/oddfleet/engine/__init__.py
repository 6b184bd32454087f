"""The `Trainer`, and the engine behind it: a step, its retries, and what is recorded of it."""
