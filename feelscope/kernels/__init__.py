"""Triton kernels (NAME_triton.py), each beside its torch reference (NAME.py)."""
