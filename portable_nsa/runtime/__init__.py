"""From a caller's arguments to a kernel's launch. Private."""
