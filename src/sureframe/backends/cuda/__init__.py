"""The NVIDIA driver, GPU memory, and torch's CUDA. Importing any of it but ``torch_cuda`` starts nothing."""
