"""Print what CuPy and MPI find here, as JSON. A process of its own, since either may crash."""

import json
import sys


def main() -> None:
    try:
        import cupy

        cards = cupy.cuda.runtime.getDeviceCount()
        name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(errors="replace")
        capability = int(cupy.cuda.Device(0).compute_capability)
    except Exception as error:
        sys.exit(f"no GPU that {sys.executable} can use: {' '.join(str(error).split())}")
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        why = " ".join(str(error).split())
        sys.exit(f"mpi4py finds no MPI; install or bring (--wheels) mpich: {why}")
    from moempi.comm._library import is_cuda_aware
    from moempi.comm.transport._nccl import load_nccl

    nccl = load_nccl()
    facts = {"card": name, "cards": cards, "capability": capability, "mpi": MPI.get_vendor()[0]}
    facts |= {"cuda_aware": is_cuda_aware(), "nccl": nccl.get_version() if nccl else 0}
    print(json.dumps(facts))


if __name__ == "__main__":
    main()
