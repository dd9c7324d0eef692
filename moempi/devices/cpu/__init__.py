"""Numba kernels. Private: import public names from ``moempi``."""

import os

# Where colorama is installed, Numba would end a program's output with an escape code, which spoils
# JSON. It takes a launcher's pseudo-terminal, such as Open MPI's, for a user's.
os.environ.setdefault("NUMBA_DISABLE_ERROR_MESSAGE_HIGHLIGHTING", "1")
