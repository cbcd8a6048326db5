"""Checking and timing implementations, and their results."""
