"""What compiling takes on any backend: sources, signatures and the disk cache."""
