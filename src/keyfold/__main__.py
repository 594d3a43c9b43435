"""`python -m keyfold`."""

import sys

from keyfold.cli import main

if __name__ == "__main__":
    sys.exit(main())
