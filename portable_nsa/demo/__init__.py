"""The main job: a small serving loop over one attention layer, and the checks on it."""
