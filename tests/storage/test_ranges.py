"""A range of a Hub file arrives right or not at all, whatever the server and the network do."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import huggingface_hub
import pytest

from lorafold.errors import InputChangedError, InputError, UnsupportedError
from lorafold.execution.threads import run_all
from lorafold.storage import hub_failures, ranges
from lorafold.storage.streaming import Stream
from tests.support import hub_server

DATA = random.Random(0).randbytes(100_003)


@pytest.fixture
def server(tmp_path, monkeypatch):
    (folder := tmp_path / "repo").mkdir()
    (folder / "a b#.bin").write_bytes(DATA)
    (folder / "empty.txt").write_bytes(b"")
    with hub_server.in_place_of_the_hub(tmp_path, monkeypatch) as hub:
        commit, hub.stream = hub.push("org/base", folder), Stream(1, {})
        hub.open = lambda name="a b#.bin": hub.stream.open("org/base", commit, name)
        yield hub


def on_cdn(change, when=lambda number: True):
    numbers = count()

    def fault(exchange):
        if exchange.server == "cdn" and exchange.status == 206 and when(next(numbers)):
            change(exchange)

    return fault


def shorten(exchange):
    exchange.body = exchange.body[: len(exchange.body) // 2]


def end_without_length(exchange):
    exchange.headers["Content-Length"], exchange.sent_bytes = None, len(exchange.body) // 2


def error_page(exchange):
    exchange.refuse(200)
    exchange.body = b"<html>Please log in to this network</html>" * 300


def whole_file_as_range(exchange):
    exchange.body = exchange.whole + b"!"


FAULTS = {
    "no answer": lambda exchange: setattr(exchange, "is_silent", True),
    "dropped connection": lambda exchange: setattr(exchange, "sent_bytes", 100),
    "empty body": lambda exchange: setattr(exchange, "body", b""),
    "short body": shorten,
    "short body of no stated length": end_without_length,
    "long body": whole_file_as_range,
    "shorter range": lambda exchange: exchange.send_range(exchange.span[:100]),
    "wider range": lambda exchange: exchange.send_range(range(len(DATA))),
    "later range": lambda exchange: exchange.send_range(range(exchange.span[0] + 1, len(DATA))),
    "no stated range": lambda exchange: exchange.headers.pop("Content-Range"),
    "ignored range": hub_server.Exchange.ignore_range,
    "error page": error_page,
    **{str(n): lambda exchange, n=n: exchange.refuse(n) for n in (403, 408, 429, 500, 502, 503)},
}


@pytest.mark.one_case_in(2)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_every_other_answer_changes_no_byte(server, fault):
    server.fault = on_cdn(FAULTS[fault], lambda number: number % 2)
    assert server.open().read() == DATA


@pytest.mark.parametrize("fault", ["no answer", "empty body", "long body", "error page", "503"])
def test_a_lasting_fault_ends_in_an_error_that_names_the_file(server, fault):
    server.fault = on_cdn(FAULTS[fault], lambda number: number > 2)
    with pytest.raises(
        InputError, match=r"cannot stream org/base/a b#.bin.*4 tries.*--resume"
    ) as e:
        server.open().read()
    assert "signature" not in str(e.value)


def test_a_broken_transfer_goes_on_from_its_last_byte_however_often_it_breaks(server):
    server.fault = on_cdn(lambda exchange: setattr(exchange, "sent_bytes", 500))
    assert server.open().read(9000) == DATA[:9000]
    assert server.stream.traffic.size_bytes == 3 * 4096 and server.stream.traffic.retries > 20


@pytest.mark.parametrize("header", [{"Retry_After": "7"}, {"RateLimit": '"resolvers";r=0;t=7'}])
def test_a_busy_server_is_left_alone_for_as_long_as_it_asks(server, monkeypatch, header):
    monkeypatch.setattr(hub_failures.time, "sleep", (waits := []).append)
    server.fault = on_cdn(lambda exchange: exchange.refuse(429, **header), lambda n: n == 0)
    assert server.open().read(10) == DATA[:10]
    assert waits == [7]


def test_a_failure_elsewhere_ends_a_wait(server):
    server.fault = on_cdn(lambda exchange: exchange.refuse(429, Retry_After="60"))

    def work(reads):
        if reads:
            return server.open().read()
        while len(server.log) < 2:
            time.sleep(0.01)
        raise KeyboardInterrupt

    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        run_all(work, [True, False], 2, lambda *_: None)
    assert time.monotonic() - start < 30


def test_the_hub_is_asked_again_only_when_its_redirect_has_expired(server):
    reader = server.open()
    first = reader.read(50_000)
    server.signature += 1
    assert first + reader.read() == DATA
    assert [exchange.status for exchange in server.log if exchange.status != 206] == [302, 403, 302]


def test_a_redirect_that_serves_only_once_is_not_tried_again_and_again(server):
    server.fault = on_cdn(lambda _: setattr(server, "signature", server.signature + 1))
    assert server.open().read() == DATA
    assert [exchange.status for exchange in server.log].count(403) == 1


def test_a_gated_file_needs_the_token_which_only_the_hub_sees(server, monkeypatch):
    server.gated = True
    with pytest.raises(InputError, match="gated; accept its terms"):
        server.open().read()
    # The first request of a process may be the client's own, for a path that the stand-in lacks.
    assert [exchange.status for exchange in server.log if exchange.status != 404] == [401]
    monkeypatch.setenv("HF_TOKEN", hub_server.TOKEN)
    assert server.open().read() == DATA
    assert {exchange.token for exchange in server.ranges} == {None}


def test_offline_mode_makes_no_request(server, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
        server.open().read()
    assert not server.log


def test_a_large_file_is_refused_where_ranges_are_ignored(server, monkeypatch):
    monkeypatch.setattr(ranges, "WHOLE_FILE_BYTES", 50_000)
    server.fault = on_cdn(FAULTS["ignored range"])
    with pytest.raises(UnsupportedError, match=r"ignores requests for byte ranges.*--stream"):
        server.open().read(8)
    assert not server.stream.traffic.size_bytes


@pytest.mark.parametrize("header", ["ETag", "X-Repo-Commit"])
def test_another_version_of_the_file_is_refused(server, header):
    server.fault = on_cdn(lambda own: own.headers.update({header: "other"}), lambda n: n > 2)
    with pytest.raises(InputChangedError, match="did not keep to commit"):
        server.open().read()


def test_an_empty_file_is_empty(server):
    assert server.open("empty.txt").read() == b""


def test_threads_that_read_anywhere_under_random_faults_get_the_files_bytes(server, monkeypatch):
    monkeypatch.setattr(hub_failures, "WAITS_SECONDS", (0,) * 20)
    chance, faults = random.Random(1), [f for name, f in FAULTS.items() if name != "error page"]
    server.fault = on_cdn(lambda own: chance.choice(faults)(own), lambda _: chance.random() < 0.2)

    def read_about(seed):
        choices, reader = random.Random(seed), server.open()
        for _ in range(25):
            start, length = choices.randrange(len(DATA) + 9), choices.choice([1, 300, 9000])
            reader.seek(start)
            assert reader.read(length) == DATA[start : start + length]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read_about, range(4)))


def test_old_blocks_make_room_for_new_ones(server):
    assert server.open().read() == DATA and server.stream.traffic.size_bytes == len(DATA)
    assert server.open().read() == DATA
    assert server.stream.traffic.size_bytes >= 2 * len(DATA) - server.stream.limit_bytes
