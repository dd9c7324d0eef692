"""Start one Python file under ``torchrun``, with all traffic on loopback."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.jobs import run_job

TWO_NODES = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}


def is_mpich():
    from mpi4py import MPI

    return MPI.get_vendor()[0] == "MPICH"


def torchrun(script, *args, workers=(2,), options=(), env=None):
    """An agent for each entry of ``workers``, as on a node. Returns each one's result."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def agent(node):
        command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(workers)}"]
        command += [f"--node-rank={node}", f"--nproc-per-node={workers[node]}", *options]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", script]
        return run_job(command, None, *args, env=TWO_NODES | (env or {}), timeout=600)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(agent, range(len(workers))))
