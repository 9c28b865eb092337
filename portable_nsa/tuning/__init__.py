"""Measures providers and launch settings on a card, for `portable-nsa tune`. Private."""
