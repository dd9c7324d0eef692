"""Compile every CUDA kernel into the disk cache, on all cores, and print a summary as JSON.

    python scripts/compile_kernels.py                    # for this machine's first GPU
    python scripts/compile_kernels.py --capability 90    # for an H100; this needs no GPU

Otherwise each kernel is compiled when it is first launched, one at a time and by every rank.
"""

import argparse
import importlib
import json
import multiprocessing
import pkgutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from moempi.cli.bench._workload import positive
from moempi.devices import cuda
from moempi.devices.cpu._threads import allowed_cores
from moempi.devices.cuda._cupy import visible_gpus
from moempi.devices.cuda._launch import VARIANTS, Variant, translation_unit
from moempi.devices.cuda._nvrtc import cached_kernel, choose_target


def all_variants() -> list[Variant]:
    # Launch code declares its kernels when it is imported.
    for module in pkgutil.iter_modules(cuda.__path__):
        if module.name != "_torch":  # It needs torch, and has no kernels.
            importlib.import_module(f"{cuda.__name__}.{module.name}")
    return list(dict.fromkeys(VARIANTS))


def compile_one(target: str, variant: Variant) -> str | None:
    """The compiler's complaint, if any. One bad kernel must not keep the rest out of the cache."""
    try:
        cached_kernel(translation_unit(variant.file), variant.name, target)
    except RuntimeError as error:
        return str(error)
    return None


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--capability", type=positive, metavar="N", help="such as 90 (default: the first GPU's)")
    add("--jobs", type=positive, metavar="N", help="processes (default: one for each core)")
    args = parser.parse_args()
    if not args.capability and not visible_gpus():
        parser.error("CuPy finds no GPU; pass --capability")
    try:
        import cupy

        target = choose_target(args.capability or int(cupy.cuda.Device(0).compute_capability))
    except (ImportError, RuntimeError) as error:
        sys.exit(f"cannot compile: {error}")

    start, variants = time.monotonic(), all_variants()
    jobs = min(args.jobs or len(allowed_cores()), len(variants))
    # CUDA does not survive a fork.
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        errors = list(filter(None, pool.map(partial(compile_one, target), variants)))
    seconds = round(time.monotonic() - start, 1)
    summary = {"target": target, "kernels": len(variants), "jobs": jobs, "seconds": seconds}
    print(json.dumps(summary | {"errors": len(errors)}))
    for complaint in errors:
        print(complaint, file=sys.stderr)
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
