"""Launch settings and vendor adapters for AMD GPUs."""
