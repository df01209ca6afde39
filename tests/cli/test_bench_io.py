"""`bench io`, and the measures of swap files that it shares with `bench`."""

import os
import tempfile
from contextlib import closing

import pytest

from offloadctl.analysis.bench import transfers
from offloadctl.analysis.bench.footprint import swap_footprint
from offloadctl.analysis.bench.transfers import CHUNK_BYTES, BareTransfers
from offloadctl.errors import StorageError
from offloadctl.units import MiB


@pytest.fixture
def folder(swap_folder):
    swap_folder.mkdir()
    return swap_folder


def test_each_engine_is_measured_and_nothing_stays(command, folder):
    outcome = command("bench", "io", folder, "--size=17MiB", "--rounds=1", "--json")
    rows = outcome.json["rows"]
    assert outcome.code == 0
    assert [row["engine"] for row in rows] == ["io_uring", "threads", "aiofiles"]
    rates = {row["engine"]: row["both_bytes_per_second"]["median"] for row in rows if not row["was_refused"]}
    assert rates[outcome.json["fastest"]] == max(rates.values()) > 0
    assert [row["page_cache_bytes"] for row in rows[1:]] == [0, 0]
    assert list(folder.iterdir()) == []


def test_an_engine_that_the_machine_blocks_is_explained(command, folder, monkeypatch):
    def open_engine(name, real=transfers.open_engine):
        if name == "io_uring":
            raise StorageError("blocked by seccomp")
        return real(name)

    monkeypatch.setattr(transfers, "open_engine", open_engine)
    outcome = command("bench", "io", "--size=8MiB", "--rounds=1", "--engines=io_uring,threads")
    assert outcome.code == 0
    assert "io_uring: blocked by seccomp" in outcome.out
    assert "{engine: threads}" in outcome.out
    assert command("bench", "io", "--size=8MiB", "--engines=io_uring").code == 1


@pytest.mark.parametrize(("size", "words"), [("1MiB", "at least 8 MiB"), ("900PiB", "free, less than")])
def test_a_size_out_of_range_is_refused(command, folder, size, words):
    assert words in command("bench", "io", folder, "--size", size).error_line


def test_the_amounts_asked_for_are_moved(folder, monkeypatch):
    moved = {"read": 0, "write": 0}

    class Counting:
        def __init__(self, name, real=transfers.open_engine):
            self.engine = real(name)
            self.close = self.engine.close

        def __getattr__(self, direction):
            def start(segments):
                moved[direction] += sum(segment[-1] for segment in segments)
                return getattr(self.engine, direction)(segments)

            return start

    monkeypatch.setattr(transfers, "open_engine", Counting)
    size = CHUNK_BYTES + MiB
    with closing(BareTransfers(folder, size, "threads")) as bare:
        for read_bytes, written_bytes in [(None, None), (0, None), (None, 0)]:
            moved.update(read=0, write=0)
            bare.run(read_bytes, written_bytes)
            assert moved == {"read": size * (read_bytes is None), "write": size * (written_bytes is None)}


def test_a_disk_that_loses_data_gets_no_rate(folder):
    with closing(BareTransfers(folder, CHUNK_BYTES, "threads")) as bare:
        os.ftruncate(bare.file.fd, 0)
        os.ftruncate(bare.file.fd, CHUNK_BYTES)
        with pytest.raises(StorageError, match="did not read back"):
            bare.run(written_bytes=0)


def test_the_page_cache_is_seen_to_fill_and_to_empty(folder):
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        for offset in (0, 70 * MiB):
            os.pwrite(file.fileno(), os.urandom(2 * MiB), offset)
        os.fsync(file.fileno())
        assert swap_footprint(folder) == pytest.approx((4 * MiB, 4 * MiB), rel=0.05)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert swap_footprint(folder).page_cache_bytes == 0
