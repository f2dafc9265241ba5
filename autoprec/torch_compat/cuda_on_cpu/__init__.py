"""Patches that let code written for CUDA run on the CPU."""
