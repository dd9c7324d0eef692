"""``python -m moempi``."""

import sys

from moempi.cli._main import main

if __name__ == "__main__":
    sys.exit(main())
