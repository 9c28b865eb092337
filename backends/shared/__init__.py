"""What the adapters of vendor libraries share, whichever GPU they serve."""
