"""The CI matrix and what its targets need. None of it is in the wheel."""
