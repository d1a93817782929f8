"""The services that come with the library. They use only what `gpuactors.actors` exports."""
