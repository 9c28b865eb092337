"""The `sglang` target of the matrix: the plugin inside the real SGLang."""
