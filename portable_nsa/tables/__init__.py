"""What was measured on a card: the fastest providers and launch settings, by the shape of a call. Private."""
