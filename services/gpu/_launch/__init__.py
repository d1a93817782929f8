"""Modules, kernels and lazy operations."""
