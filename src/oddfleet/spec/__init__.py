"""Plain data and pure functions, without torch."""
