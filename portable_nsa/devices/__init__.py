"""What a device is. Private."""
