"""Unix sockets between the ranks of an emulated NCCL communicator."""

import collections
import json
import socket
import struct
import tempfile
import time
from pathlib import Path

from tests.emulator import stream
from tests.emulator.core import DeviceFault

HEADER = struct.Struct("?q")  # whether a message is a note rather than payload, and its size


class Link:
    """Notes and payloads to and from one peer, in order. No call blocks."""

    def __init__(self, connection):
        connection.setblocking(False)
        self.connection = connection
        self.notes = collections.deque()
        """The notes received so far."""
        self.landings = collections.deque()
        """The memory into which the next payloads go."""
        self.outbox = collections.deque()
        self.closed = False
        """The peer is gone, and all that it sent has been read."""
        self._reader = self._read_messages()

    def send_note(self, note):
        text = json.dumps(note).encode()
        self.outbox.append(memoryview(HEADER.pack(True, len(text)) + text))

    def send_payload(self, memory):
        self.outbox += memoryview(HEADER.pack(False, len(memory))), memoryview(memory)

    def pump(self):
        """Send and receive as much as the socket takes and has."""
        try:
            while self.outbox:
                if self.outbox[0]:
                    self.outbox[0] = self.outbox[0][self.connection.send(self.outbox[0]) :]
                else:
                    self.outbox.popleft()
        except OSError:
            pass  # the socket is full, or else the reader will find it closed
        next(self._reader)

    def _read_messages(self):
        header = bytearray(HEADER.size)
        while True:
            yield from self._read_into(header)
            is_note, size = HEADER.unpack(header)
            if is_note:
                text = bytearray(size)
                yield from self._read_into(text)
                self.notes.append(json.loads(text))
            else:
                yield from self._read_into(self.landings[0])
                self.landings.popleft()

    def _read_into(self, memory):
        rest = memoryview(memory)
        while rest:
            try:
                count = self.connection.recv_into(rest)
            except BlockingIOError:
                yield
                continue
            except OSError:  # the peer has gone, or another thread has aborted
                count = 0
            if not count:
                self.closed = True
                yield
            rest = rest[count:]


def connect(token, size, rank, introduction):
    """Wait for all ranks that hold a token. Returns their links and introductions, by rank."""
    deadline = time.monotonic() + stream.PATIENCE

    def path(owner):
        return Path(tempfile.gettempdir(), f"nccl-{token}-{owner}")

    def patiently(attempt):
        while True:
            try:
                return attempt()
            except (BlockingIOError, FileNotFoundError, ConnectionRefusedError):
                if time.monotonic() > deadline:
                    raise DeviceFault("deadlock: not all ranks made the communicator") from None
                time.sleep(1e-3)

    def first_note(link):
        link.pump()
        if link.notes:
            return link.notes.popleft()
        raise ConnectionResetError("a peer has gone") if link.closed else BlockingIOError

    unnamed = []
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path(rank)))
        try:
            listener.listen(size)
            listener.setblocking(False)
            for lower in range(rank):
                connection = socket.socket(socket.AF_UNIX)
                patiently(lambda c=connection, lower=lower: c.connect(str(path(lower))))
                unnamed.append(Link(connection))
            unnamed += [Link(patiently(listener.accept)[0]) for _ in range(rank + 1, size)]
        finally:
            path(rank).unlink()
    for link in unnamed:
        link.send_note([rank, introduction])
        link.pump()
    links, introductions = {}, {rank: introduction}
    for link in unnamed:
        peer, introductions[peer] = patiently(lambda link=link: first_note(link))
        links[peer] = link
    return links, introductions
