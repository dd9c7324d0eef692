"""Compile every CUDA kernel into the disk cache, before any is launched. This needs no GPU."""

import importlib
import multiprocessing
import pkgutil
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from moempi.devices import cuda
from moempi.devices.cuda._launch import VARIANTS, Variant, translation_unit
from moempi.devices.cuda._nvrtc import cached_kernel, choose_target


def all_variants() -> list[Variant]:
    # Launch code declares its kernels when it is imported.
    for module in pkgutil.iter_modules(cuda.__path__):
        if module.name != "_torch":  # It needs torch, and has no kernels.
            importlib.import_module(f"{cuda.__name__}.{module.name}")
    return list(dict.fromkeys(VARIANTS))


def compile_all(variants: list[Variant], capability: int, jobs: int) -> tuple[str, list[str]]:
    """The target, and the compiler's complaints. One bad kernel keeps no other out of the cache."""
    target = choose_target(capability)
    # CUDA does not survive a fork.
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        return target, list(filter(None, pool.map(partial(_compile, target), variants)))


def _compile(target: str, variant: Variant) -> str | None:
    try:
        cached_kernel(translation_unit(variant.file), variant.name, target)
    except RuntimeError as error:
        return str(error)
    return None
