"""`python -m gpuactors`."""

import sys

from gpuactors.services.cli._command import main

if __name__ == "__main__":
    sys.exit(main())
