"""A PMI-1 server, by which MPICH's ranks find each other where no MPI launcher started them.

It is a process of its own, since mpi4py holds the GIL in ``MPI_Init`` and calls ``MPI_Finalize``
when Python has stopped. It imports only the standard library, and reads its settings from standard
input. It listens until all ranks have joined, and ends when all have finalised or one has died.
"""

import asyncio
import contextlib
import json
import resource
import secrets
import socket
import sys

_KVS = f"moempi_{secrets.token_hex(8)}"
"""MPICH names its shared memory after this, so no two jobs may have the same, even in turn."""
_GREETING_SECONDS = 10.0
"""A rank sends the secret as soon as it has connected."""
_FIXED_REPLIES = {
    "init": "response_to_init pmi_version=1 pmi_subversion=1 rc=0",
    "get_maxes": "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024",
    "get_appnum": "appnum rc=0 appnum=0",
    "get_my_kvsname": f"my_kvsname rc=0 kvsname={_KVS}",
    "get_universe_size": "universe_size rc=0 size=-1",
}


class Server:
    _listening: asyncio.Server

    def __init__(self, size: int, secret: str, mapping: str) -> None:
        self._size, self._greeting = size, f"{secret}\n".encode()
        self._values = {"PMI_process_mapping": mapping}
        self._in_barrier: list[asyncio.StreamWriter] = []
        self._connected = self._finalized = 0
        self._ended = asyncio.Event()

    async def run(self, listener: socket.socket, timeout: float) -> None:
        """Serve until the job ends, or until some rank has taken ``timeout`` to connect."""
        self._listening = await asyncio.start_server(self._serve, sock=listener, backlog=self._size)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._ended.wait(), timeout)
        if self._connected == self._size:
            await self._ended.wait()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with (
            contextlib.closing(writer),
            contextlib.suppress(OSError, ValueError, asyncio.CancelledError),
        ):
            greeting = await asyncio.wait_for(reader.readline(), _GREETING_SECONDS)
            if (
                not secrets.compare_digest(greeting, self._greeting)
                or self._connected == self._size
            ):
                return
            self._connected += 1
            if self._connected == self._size:
                self._listening.close()
            finalized = False
            try:
                finalized = await self._converse(reader, writer)
            finally:
                self._finalized += finalized
                if not finalized or self._finalized == self._size:
                    self._ended.set()

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        """Answer a rank until it stops. Returns whether it finalised."""
        async for line in reader:
            # A value comes last, and may hold spaces.
            head, _, value = line.decode("latin-1").removesuffix("\n").partition(" value=")
            fields = dict(word.partition("=")[::2] for word in head.split())
            match fields.get("cmd"):
                case command if command in _FIXED_REPLIES:
                    _reply(writer, _FIXED_REPLIES[command])
                case "put":
                    self._values[fields["key"]] = value
                    _reply(writer, "put_result rc=0")
                case "get" if self._values.get(fields["key"]):
                    _reply(writer, f"get_result rc=0 value={self._values[fields['key']]}")
                case "get":
                    _reply(writer, "get_result rc=1 msg=key_not_found")
                case "barrier_in":
                    self._in_barrier.append(writer)
                    if len(self._in_barrier) == self._size:
                        while self._in_barrier:
                            _reply(self._in_barrier.pop(), "barrier_out rc=0")
                case "finalize":
                    _reply(writer, "finalize_ack rc=0")
                    return True
                case "abort":
                    break
                case _:
                    print(f"moempi: {head!r} needs an MPI launcher; use mpiexec", file=sys.stderr)
                    break
        return False


def _reply(writer: asyncio.StreamWriter, text: str) -> None:
    writer.write(f"cmd={text}\n".encode("latin-1"))


def main() -> None:
    settings = json.load(sys.stdin)
    with contextlib.suppress(ValueError):  # A socket for each rank may pass the soft limit.
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    listener, timeout = socket.socket(fileno=settings.pop("fd")), settings.pop("timeout")
    asyncio.run(Server(**settings).run(listener, timeout))


if __name__ == "__main__":
    main()
