"""The plugin inside vLLM's real engine, on a CPU."""
