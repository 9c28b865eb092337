"""Merges the reports of many targets, and compares them with each other and with earlier ones. See docs/matrix.md."""
