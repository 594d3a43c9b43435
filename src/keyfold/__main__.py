"""`python -m keyfold`."""

import sys

from keyfold.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
