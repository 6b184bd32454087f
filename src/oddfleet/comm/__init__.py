"""How ranks find each other, talk, and fail together."""
