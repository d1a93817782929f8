"""What pytest finds by this package's entry point."""

from gpuactors.services.testing._fixture import fresh_gpu as fresh_gpu
