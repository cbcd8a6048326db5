"""Runnable examples. A package, so that the tests and benchmarks can import the engine."""
