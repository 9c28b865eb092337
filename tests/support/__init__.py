"""What several test modules share. The tests may import this and ci/, and nothing imports a test module."""
