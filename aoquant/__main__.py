"""`python -m aoquant`, which is the same as the `aoquant` command."""

import sys

from aoquant.cli import main

if __name__ == "__main__":
    sys.exit(main())
