"""Evidence for GPUs that the machine lacks: their kernels compiled, and for AMD's, executed by an emulator."""
