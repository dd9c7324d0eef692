"""The rendezvous under torchrun. All of its sockets here are on loopback."""

import asyncio
import socket

import pytest

from moempi.comm import _pmi_server
from moempi.comm._rendezvous import addresses_of, listen, process_mapping


@pytest.mark.parametrize(
    ("nodes", "wanted"),
    [
        ("aaaa", "(vector,(0,1,4))"),
        ("aabbcc", "(vector,(0,3,2))"),
        ("aabbc", "(vector,(0,2,2),(2,1,1))"),
        ("baba", "(vector,(0,2,1),(0,2,1))"),
        ([rank // 8 for rank in range(8192)], "(vector,(0,1024,8))"),
        ("abb" * 200, ""),
    ],
    ids=["one", "even", "uneven", "interleaved", "large", "too long for a line"],
)
def test_the_process_mapping(nodes, wanted):
    assert process_mapping(nodes) == wanted


@pytest.mark.parametrize(
    ("addresses", "bound"), [([[], []], "127.0.0.1"), ([[], [], ["127.0.0.2"]], "127.0.0.2")]
)
def test_rank_0_listens_only_where_the_other_hosts_look_for_it(addresses, bound):
    with listen(addresses) as listener:
        assert listener.getsockname()[0] == bound


def test_where_a_rank_looks_for_rank_0(monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    assert addresses_of("127.0.0.3") == ["127.0.0.3"]
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.2")
    assert addresses_of("another") == ["127.0.0.2"]
    assert addresses_of(socket.gethostname()) == []


def test_an_address_that_is_no_use_is_refused_with_the_remedy(monkeypatch):
    def refuse(*_, **__):
        raise OSError("not here")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket, "create_server", refuse)
    with pytest.raises(RuntimeError, match=r"cannot find rank 0's host .* set MASTER_ADDR"):
        addresses_of("another")
    with pytest.raises(RuntimeError, match=r"cannot listen on 127\.0\.0\.2; set MASTER_ADDR"):
        listen([[], ["127.0.0.2"]])


def test_the_server_keeps_only_its_ranks_and_then_stops_listening(monkeypatch):
    async def connect(greeting):
        reader, writer = await asyncio.open_connection(*address)
        writers.append(writer)
        writer.write(greeting)
        return reader, writer

    async def job():
        serving = asyncio.create_task(_pmi_server.Server(2, "secret", "").run(listener, 60))
        for greeting in b"", b"sec", b"another\n":
            reader, _ = await connect(greeting)
            assert await reader.read() == b""
        ranks = [await connect(b"secret\ncmd=get_appnum\n") for _ in range(2)]
        for reader, _ in ranks:
            assert await reader.readline() == b"cmd=appnum rc=0 appnum=0\n"
        assert listener.fileno() == -1
        for reader, writer in ranks:
            writer.write(b"cmd=finalize\n")
            assert await reader.readline() == b"cmd=finalize_ack rc=0\n"
        await serving
        for writer in writers:
            writer.close()

    monkeypatch.setattr(_pmi_server, "_GREETING_SECONDS", 0.5)
    listener, writers = listen([[], []]), []
    address = listener.getsockname()
    asyncio.run(asyncio.wait_for(job(), 60))
