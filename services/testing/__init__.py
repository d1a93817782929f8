"""What `gpuactors.testing` and the pytest plugin export."""
