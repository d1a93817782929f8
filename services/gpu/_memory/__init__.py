"""Buffers, their copies, and sharing them with other libraries."""
