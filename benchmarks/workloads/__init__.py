"""The shapes that are timed."""
