"""Checks, converts and reads what callers pass in. Private."""
