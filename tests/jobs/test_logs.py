import random
from dataclasses import asdict

import pytest

from airflow_provider_rayxla.jobs.logs import Cursor, clean, follow


class Log:
    """A growing file behind Ray's tail route."""

    def __init__(self):
        self.data, self.fetched = b"", 0

    def tail(self, lines, most_bytes):
        data = b"".join(self.data.splitlines(keepends=True)[-lines:])
        self.fetched += min(len(data), most_bytes)
        return data if len(data) <= most_bytes else None


@pytest.mark.parametrize("seed", range(10))
def test_every_line_is_shown_once_however_the_log_grows_and_the_reader_restarts(seed):
    chance, log, cursor, shown = random.Random(seed), Log(), Cursor(), []
    lines = [f"line {index}" for index in range(9000)]
    text, written = "\n".join(lines).encode(), 0
    while written < len(text):
        written += chance.choice([0, 3, 50, 3000, 30_000])
        log.data = text[:written]
        shown += follow(log.tail, cursor, final=written >= len(text))
        cursor = Cursor(**asdict(cursor))

    assert shown == lines


def test_repeated_lines_are_all_shown():
    log, cursor = Log(), Cursor()
    for _ in range(8):
        log.data += b"waiting\n" * 100
        assert follow(log.tail, cursor) == ["waiting"] * 100


def test_a_flood_is_announced_and_following_goes_on_after_it():
    log, cursor = Log(), Cursor()
    log.data = b"".join(b"%d\n" % index for index in range(100_000))

    notice, *lines = follow(log.tail, cursor)
    log.data += b"calm\n"

    assert "left out" in notice and lines[-1] == "99999"
    assert follow(log.tail, cursor) == ["calm"]
    assert log.fetched < len(log.data) / 10


def test_one_endless_line_is_announced_once():
    log, cursor = Log(), Cursor()
    log.data = b"x" * (5 << 20)

    assert [len(follow(log.tail, cursor)) for _ in range(3)] == [1, 0, 0]


@pytest.mark.parametrize(
    ("raw", "shown"),
    [
        (b"\x1b[36m(Worker pid=1)\x1b[0m hello\r", "(Worker pid=1) hello"),
        (b"10%|#  | 1/10\r100%|###| 10/10", "100%|###| 10/10"),
        (b"Epoch 0:  45%|####  | 9/20 [00:01<00:01,  8.1it/s]", None),
        (b"37it [00:03, 12.1it/s]", None),
        (b"accuracy 45% | loss 0.3", "accuracy 45% | loss 0.3"),
        (b"caf\xe9", "caf\ufffd"),
        (b"  ", None),
    ],
)
def test_colours_and_progress_bars_are_left_out(raw, shown):
    assert clean(raw) == shown
