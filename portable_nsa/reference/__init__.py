"""Each operation in plain torch: the definition that kernels are held to. It reads lengths on the host."""
