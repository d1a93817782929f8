"""The host backend: the same CUDA C++, built by the system compiler and run on CPU threads."""
