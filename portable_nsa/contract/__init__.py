"""What the planner, the cache and every kernel agree on. Providers reach it through the calls of `ops`."""
