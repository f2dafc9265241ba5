"""A CUDA GPU's arithmetic, reproduced on the CPU."""
