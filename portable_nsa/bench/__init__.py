"""The benchmark: the library's kernels beside the floor and the installed peers."""
