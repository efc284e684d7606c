"""PyTorch's formats, read without torch."""
