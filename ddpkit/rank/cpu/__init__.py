"""Running code that was written for GPUs on the CPU."""
