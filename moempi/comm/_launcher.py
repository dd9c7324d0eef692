"""What started this process, as its environment tells it. Nothing here starts MPI."""

import os
import sys

MPI_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID")
MPI_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def first_number(*variables: str) -> int | None:
    """The value of the first of these environment variables that holds a number."""
    values = (os.environ.get(name, "") for name in variables)
    return next((int(value) for value in values if value.isdecimal()), None)


def torch_world() -> tuple[int, int]:
    """The rank and size that ``torch.distributed`` has, or would get from ``torchrun``."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank, size = first_number("RANK"), first_number("WORLD_SIZE")
    return (0, 1) if rank is None or size is None else (rank, size)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def only_torch_knows_the_world() -> bool:
    """Whether the job has several processes, and MPI has no launcher of its own to find them by.

    In ``srun torchrun``, the outer launcher's variables describe the agents and not the workers.
    """
    launcher = first_number(*MPI_RANK_VARIABLES) is not None and not under_torchrun()
    return torch_world()[1] > 1 and not launcher
