import io
import random
from dataclasses import asdict

import pytest
from rich.console import Console
from rich.progress import Progress
from tqdm import tqdm

from airflow_provider_rayxla.jobs.logs import Cursor, clean, follow, with_lines_cut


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


USERS_LINES = [
    "val acc: 87% | f1: 0.81 | auc: 0.9",
    "| train | 87% | 0.81 |",
    "cpu 45%|mem 30%|disk 9%",
    "45%|#####     | of the budget",
    "epoch 3 [00:12, 85.1 rows/s] loss 0.3",
    "epoch 3 [00:12, 85.1it/s]",
    "acc 87% | 870/1000 [val]",
    "shape [3, 4]",
]


def shown_of(text):
    return [line for raw in text.encode().split(b"\n") if (line := clean(with_lines_cut([raw], 1 << 20)))]


@pytest.mark.parametrize("line", USERS_LINES)
def test_a_line_that_resembles_a_bar_is_kept(line):
    assert shown_of(line) == [line]
    assert shown_of(f"\x1b[36m(Worker pid=1)\x1b[0m {line}\r") == [f"(Worker pid=1) {line}"]


@pytest.mark.parametrize(
    "options",
    [
        {"total": 5000},
        {},
        {"total": 5000, "ascii": True, "desc": "Epoch 0", "postfix": {"loss": 0.5, "sizes": [1, 2]}},
        {"total": 5000, "unit": " row", "unit_scale": True},
        {"unit": " row", "unit_scale": True},
        {"total": 1 << 30, "unit": "B", "unit_scale": True, "position": 1},
    ],
    ids=str,
)
def test_a_running_tqdm_bar_is_left_out_and_what_is_printed_beside_it_is_kept(options):
    output = io.StringIO()
    with tqdm(file=output, mininterval=0, miniters=1, leave=False, **options) as bar:
        for _ in range(1000):
            bar.update()
        assert shown_of(output.getvalue()) == []
        for line in USERS_LINES:
            print(line, file=output)
            print("not ended", end="", file=output)
            bar.update()

    shown = "\n".join(shown_of(output.getvalue()))
    assert all(line in shown for line in USERS_LINES)
    assert shown.count("not ended") == len(USERS_LINES)


def test_lightnings_bars_are_left_out_and_a_models_lines_are_kept(capsys):
    from lightning import Trainer
    from lightning.pytorch.callbacks import TQDMProgressBar
    from lightning.pytorch.demos.boring_classes import BoringModel

    class Printing(BoringModel):
        def on_train_batch_end(self, outputs, batch, index):
            print(USERS_LINES[index])

    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False, "accelerator": "cpu"}
    Trainer(max_epochs=2, limit_train_batches=len(USERS_LINES), callbacks=TQDMProgressBar(), **quiet).fit(Printing())

    shown = shown_of(capsys.readouterr().out)
    own = [line for line in shown if line.endswith(tuple(USERS_LINES))]
    assert len(own) == 2 * len(USERS_LINES)
    assert all("100%|" in line for line in shown if line not in own)


def test_lines_beside_a_rich_bar_are_kept():
    output = io.StringIO()
    with Progress(console=Console(file=output, force_terminal=True), auto_refresh=False) as progress:
        task = progress.add_task("Working", total=len(USERS_LINES))
        for line in USERS_LINES:
            progress.console.print(line, markup=False)
            progress.update(task, advance=1, refresh=True)

    shown = "\n".join(shown_of(output.getvalue()))
    assert all(line in shown for line in USERS_LINES)


@pytest.mark.parametrize("block", [1, 3, 40])
def test_repeated_lines_are_all_shown_in_a_long_log(block):
    log, cursor = Log(), Cursor()
    for start in range(0, 8000, 1000):
        log.data += b"".join(b"%d\n" % index for index in range(start, start + 1000))
        follow(log.tail, cursor)
    repeated = [f"waiting {index}" for index in range(block)]

    for times in (1, 0, 2, 120 // block, 0, 360 // block, 1, 1200 // block, 1):
        log.data += "".join(f"{line}\n" for line in repeated * times).encode()
        assert follow(log.tail, cursor) == repeated * times


def test_repeats_beyond_counting_are_announced_once():
    log, cursor, shown = Log(), Cursor(), []
    for _ in range(12):
        log.data += b"waiting\n" * 1000
        shown += follow(log.tail, cursor)
    log.data += b"done\n"

    assert len([line for line in shown if "repeats may be left out" in line]) == 1
    assert follow(log.tail, cursor) == ["done"]
