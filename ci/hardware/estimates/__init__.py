"""Estimates, on the emulator, what our gfx950 kernels and their peers issue. docs/amd-estimates.md has the method."""
