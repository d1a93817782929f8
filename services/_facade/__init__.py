from gpuactors.actors import *  # noqa: F403
