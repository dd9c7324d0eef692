"""A GPU emulator, on which the shipped kernels and their launch code run unchanged.

``backend.Emulated`` is the way in, and ``nccl`` stands in for ``cupy.cuda.nccl``. Kernels are
compiled by g++ against ``native/shim.h`` and run on fibers. Whatever a GPU would refuse, or get
wrong only now and then, raises ``core.DeviceFault``: when the work is queued if it shows then, and
otherwise when the stream is waited for. Its speed says nothing about a GPU's.

MOEMPI_EMULATOR_SEED      picks other orders for blocks and threads (default 0)
MOEMPI_EMULATOR_CACHE     the folder for compiled kernels (default build/emulator)
MOEMPI_EMULATOR_SANITIZE  1 puts ASan and UBSan in place of the emulator's checks on loads and
                          stores; ``build.sanitizer_environment()`` gives all that this needs
"""
