"""Groups named by their ranks in the world, each made once and by its members alone."""

from moempi.comm._group import Group, as_timeout, world
from moempi.comm._library import load_mpi
from moempi.comm.control._lifecycle import Phase

_groups: dict[tuple[tuple[int, ...], str | None], Group] = {}


def subgroup(ranks: tuple[int, ...], transport: str | None = None) -> Group:
    """The group of these ranks, in this order. One that has been closed is made again."""
    from moempi.comm.control._abort import abort_after

    everyone = load_mpi().COMM_WORLD
    if transport is None and ranks == tuple(range(everyone.size)):
        return world()
    group = _groups.get((ranks, transport))
    if group is None or group._state.life.phase is Phase.CLOSED:
        what = "MPI_Comm_create_group, which every member of a new group must reach"
        whole = everyone.Get_group()
        members = whole.Incl(ranks)
        with abort_after(as_timeout(None), what):
            comm = everyone.Create_group(members)
        try:
            group = _groups[ranks, transport] = Group(comm, transport=transport)
        finally:
            for handle in (comm, members, whole):
                handle.Free()
    return group
