"""The `gpuactors` command."""
