"""A compiled kernel: its signature, the checks on a launch, and the launch itself."""

import ctypes
import functools
import itertools
import math

import numpy as np

from tests.emulator.build import SANITIZE, CompileError, kernel_library, source_lines
from tests.emulator.core import DeviceFault, KernelInfo, core
from tests.emulator.memory import block_at

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
MAX_SHARED_BYTES = 48 * 1024 + 64  # g++ pads a little more than NVRTC
MAX_ARGUMENT_BYTES = 4096
BARRIER_SYMBOL = b"_ZN3emu7barrierE"
KINDS = {
    "p": ("a pointer", np.uint64),
    "i": ("an integer of {} bytes", np.integer | np.bool),
    "f": ("a NumPy float of {} bytes", np.floating),
    "s": ("a struct of {} bytes, as a NumPy array of one element", np.ndarray),
}


class CompiledKernel:
    def __init__(self, source, name):
        core()
        self.name = name
        self._library = kernel_library(source, name)
        self._info = info = KernelInfo()
        ctypes.PyDLL(self._library).emu_describe(ctypes.byref(info))
        info.has_barrier = BARRIER_SYMBOL in self._library.read_bytes()
        listed = itertools.takewhile(lambda parameter: parameter.size, info.parameters)
        self._parameters = [(chr(parameter.kind), parameter.size) for parameter in listed]
        self.max_threads = info.max_threads or MAX_THREADS
        shared = info.shared_end - info.shared
        if shared > MAX_SHARED_BYTES and not SANITIZE:
            raise CompileError(f"{name} has {shared} bytes of shared memory, over 48 KiB")
        if sum(size for _, size in self._parameters) > MAX_ARGUMENT_BYTES:
            raise CompileError(f"{name} has over {MAX_ARGUMENT_BYTES} bytes of parameters")

    def prepare(self, grid, block, arguments, gpu, seed, moment):
        """Check a launch, copy its arguments, and return the step that runs it."""
        grid, block = self._shape("grid", grid, MAX_GRID), self._shape("block", block, MAX_BLOCK)
        if math.prod(block) > self.max_threads:
            raise DeviceFault(
                f"{self.name}: illegal launch: block {block} has over {self.max_threads} threads"
            )
        if len(arguments) != len(self._parameters):
            raise DeviceFault(
                f"{self.name} takes {len(self._parameters)} arguments, not {len(arguments)}"
            )
        blocks = set()
        packed = b"".join(self._pack(*numbered, gpu, blocks) for numbered in enumerate(arguments))
        shapes = (ctypes.c_uint * 6)(*grid, *block)
        return functools.partial(self._run, shapes, packed, gpu, seed, blocks, moment)

    def _shape(self, what, shape, limits):
        if not (
            isinstance(shape, tuple)
            and 1 <= len(shape) <= 3
            and all(isinstance(extent, int | np.integer) for extent in shape)
            and all(1 <= extent <= limit for extent, limit in zip(shape, limits, strict=False))
        ):
            raise DeviceFault(
                f"{self.name}: illegal launch: {what} is {shape!r}, not a tuple of up to three "
                f"integers from 1 to {limits}"
            )
        return (*map(int, shape), 1, 1)[:3]

    def _pack(self, index, argument, gpu, blocks):
        kind, size = self._parameters[index]
        wanted, types = KINDS[kind]
        what = f"{self.name}: argument {index}"
        if kind == "p" and (argument is None or type(argument) is int):
            argument = np.uint64(argument or 0)
        elif type(argument) is int:
            argument = np.int64(argument)
        if not (isinstance(argument, types) and argument.size == 1 and argument.nbytes == size):
            raise DeviceFault(f"{what} is {argument!r}, but must be {wanted.format(size)}")
        if kind == "p" and argument:
            blocks.add(block_at(what, argument, 0, gpu, pinned=True))
        return argument.tobytes() + bytes(-size % 16)

    def _run(self, shapes, packed, gpu, seed, blocks, moment):
        site = ctypes.c_size_t()
        if fault := core().emu_launch(self._info, shapes, packed, gpu, seed, site):
            lines = source_lines(self._library, site.value)
            raise DeviceFault(f"{self.name}: {fault.decode()}{lines}")
        for block in blocks:
            if not block.freed:
                block.use_as_kernel_did(self.name, moment)


compiled_kernel = functools.cache(CompiledKernel)
