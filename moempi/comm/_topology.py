"""Which of a group's ranks share a node."""

from mpi4py import MPI

from moempi.comm.control._abort import abort_after
from moempi.comm.control._channel import Channel
from moempi.devices.cpu._threads import allowed_cores, share_cores


def split_by_node(comm: MPI.Intracomm) -> MPI.Intracomm:
    return MPI.Intracomm(comm.Split_type(MPI.COMM_TYPE_SHARED, comm.rank))


class Topology:
    """Made by all ranks straight after a round, which shows that none will keep MPI blocked."""

    def __init__(self, channel: Channel) -> None:
        with abort_after(channel.timeout, "MPI_Comm_split_type"):
            self.comm = split_by_node(channel.comm)
        """That of this rank's node."""
        inner, outer = self.comm.Get_group(), channel.comm.Get_group()
        self.local: list[int] = inner.Translate_ranks(None, outer)
        """The ranks on this rank's node, ascending."""
        inner.Free()
        outer.Free()

        by_lowest: dict[int, list[int]] = {}
        for rank, lowest in enumerate(channel.allgather(self.local[0])):
            by_lowest.setdefault(lowest, []).append(rank)
        self.nodes = list(by_lowest.values())
        """Each node's ranks, in the order of their lowest."""

        mask = sum(1 << core for core in allowed_cores())
        masks = channel.allgather(f"{mask:x}", (self.comm, self.local))
        share_cores(sum(int(other, 16) & mask != 0 for other in masks))
