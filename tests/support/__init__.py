"""Helpers and the float64 reference that the tests share."""
