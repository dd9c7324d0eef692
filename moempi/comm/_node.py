"""The ranks of a group that share this rank's node."""

from mpi4py import MPI

from moempi.comm._ending import abort_after
from moempi.comm._link import Link
from moempi.devices.cpu._threads import allowed_cores, share_cores


class Node:
    """Made by all ranks straight after a round, which shows that none will keep MPI blocked."""

    def __init__(self, link: Link) -> None:
        with abort_after(link.timeout, "MPI_Comm_split_type"):
            self.comm = MPI.Intracomm(link.comm.Split_type(MPI.COMM_TYPE_SHARED, link.rank))
        inner, outer = self.comm.Get_group(), link.comm.Get_group()
        self.ranks: list[int] = inner.Translate_ranks(None, outer)
        """Their ranks in the group, ascending, this one's included."""
        inner.Free()
        outer.Free()

        mask = sum(1 << core for core in allowed_cores())
        masks = link.share(f"{mask:x}", self.ranks).values()
        share_cores(sum(int(other, 16) & mask != 0 for other in masks))
