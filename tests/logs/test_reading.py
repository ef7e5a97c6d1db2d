"""Logs as people save them give the same steps, or a message that names the row."""

import io
import re
import warnings
from datetime import UTC, datetime, timedelta

import gymnasium as gym
import minari
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedrac import BadInput, Config
from fedrac.core.spaces import Spaces
from fedrac.logs import rows as log_rows
from fedrac.logs.reading import read_log
from fedrac.rollouts.describe import describe

SEEN = {"kind": "Box", "shape": [1]}
SPACES = Spaces(SEEN, {"kind": "Box", "shape": [1], "dtype": "float32", "low": [0], "high": [100]})
NAMES = {"observation": ["heat"], "action": ["power"], "reward": "pay", "time": "stamp"}
HEADER = ["stamp", "heat", "power", "pay"]
FIRST = datetime(2026, 3, 1, 23, 30)  # the log passes a midnight
STAMPS = [FIRST + timedelta(minutes=row) for row in range(60)]
ROWS = [[stamp, 1000.25 + row, row + 0.5, -row] for row, stamp in enumerate(STAMPS)]
ALL = list(range(59))


def text(rows=ROWS, delimiter=",", stamp="%Y-%m-%d %H:%M:%S", number=str, end="\n", header=HEADER):
    def cell(value):
        if isinstance(value, datetime):
            return value.strftime(stamp)
        return value if isinstance(value, str) else number(value)

    return "".join(delimiter.join(map(cell, row)) + end for row in [header, *rows])


def edited(row, column, value):
    rows = [list(each) for each in ROWS]
    rows[row][HEADER.index(column)] = value
    return rows


def read(folder, content, spaces=SPACES, population=None, **names):
    path = folder / "log.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    config = Config(logs=NAMES | {"path": path} | names, population=population or {})
    return read_log(config, 0, {}, spaces)


def rows_behind(log):
    """Return which of ROWS each step began at, once its other numbers are known to be right."""
    steps = log.steps
    rows = steps.observations[:, 0] - 1000.25
    assert steps.next_observations[:, 0] - 1000.25 == pytest.approx(rows + 1)
    assert 50 + 50 * steps.raw_actions[:, 0] == pytest.approx(rows + 0.5)
    assert steps.rewards == pytest.approx(-rows)
    return rows.round().tolist()


def german(value):
    return f"{value:_.2f}".replace(".", ",").replace("_", ".")


SAVED = {
    "plain": text(),
    "Excel's UTF-8": "\ufeff" + text(end="\r\n"),
    "UTF-16 with tabs": text(delimiter="\t", end="\r\n").encode("utf-16"),
    "Windows-1252 under a title": ("Küche, Ofen 2\n\n" + text()).encode("cp1252"),
    "German": text(delimiter=";", stamp="%d.%m.%Y %H:%M:%S", number=german),
    "thousands": text(number=lambda value: f'"{value:,.2f}"'),
    "day first": text(stamp="%d/%m/%Y %H:%M"),
    "month first": text(stamp="%m/%d/%Y %I:%M:%S %p"),
    "a historian's dates": text(stamp="%d-%b-%y %H:%M:%S"),
    "with a zone": text(stamp="%Y-%m-%dT%H:%M:%S+01:00"),
    "a bare midnight": text().replace(" 00:00:00", ""),
    "a spreadsheet's days": text([[46_000 + n / 1440, *row[1:]] for n, row in enumerate(ROWS)]),
    "newest first": text(ROWS[::-1]),
    "two exports that overlap": text(ROWS[20:]) + text(ROWS[:30]),
    "empty lines": text(end="\r\r\n") + ",,,\n,,,\n",
    "spaces": text(delimiter=", ", header=["Stamp", "HEAT ", "power", "pay"]),
    "a last delimiter": ",".join(HEADER) + "\n" + text(end=",\n").partition("\n")[2],
    "notes": text([[*row, '"a,\nb"'] for row in ROWS], header=[*HEADER, "note"]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_same_steps(name, tmp_path):
    log = read(tmp_path, SAVED[name])
    assert rows_behind(log) == ALL
    assert log.steps.ends.tolist() == [58] and not log.warnings


@pytest.mark.parametrize(
    ("rows", "lost", "warning"),
    [
        (ROWS[:30] + ROWS[33:], [29, 30, 31, 32], ""),
        (edited(30, "heat", "I/O Timeout"), [29, 30], "row 32 has no number in the column 'heat'"),
        (edited(30, "heat", 3.4e38), [29, 30], "row 32 has no number in the column 'heat'"),
        (edited(30, "power", ""), [30], "row 32 has no number in the column 'power'"),
        (edited(30, "stamp", "?"), [29, 30], "row 32 has no time in the column 'stamp'"),
        (edited(30, "power", -9999), [30], "row 32 has an action outside .* power = -9999"),
        ([*ROWS[:30], ROWS[30][:3], *ROWS[31:]], [29, 30], "row 32 has no time"),
        ([["", "K", "kW", "EUR"], *ROWS], [], "row 2 has no time"),
    ],
)
def test_only_the_steps_that_touch_a_bad_row_are_left_out(rows, lost, warning, tmp_path):
    log = read(tmp_path, text(rows))
    assert rows_behind(log) == [row for row in ALL if row not in lost]
    assert len(log.steps.ends) == 1 + bool(lost)
    assert len(log.warnings) == bool(warning)
    assert all(re.search(warning, each) for each in log.warnings)


@given(st.permutations(range(60)), st.sets(st.integers(0, 59), max_size=10))
def test_no_order_or_loss_of_rows_misaligns_a_step(tmp_path_factory, order, lost):
    rows = [ROWS[row] for row in [*order, *order[:5]] if row not in lost]
    log = read(tmp_path_factory.mktemp("log"), text(rows, stamp="%d/%m/%Y %H:%M"))
    assert rows_behind(log) == [row for row in ALL if lost.isdisjoint([row, row + 1])]


def in_batches(labels, **more):
    rows = [[*row, label, *more.values()] for row, label in zip(ROWS, labels, strict=True)]
    return text(rows, header=[*HEADER, "batch", *more])


def test_episodes_end_where_their_column_changes_or_says_so(tmp_path):
    batches = in_batches(30 * "B" + 30 * "A")
    log = read(tmp_path, batches, time=None, episode="batch")
    assert rows_behind(log) == [*range(29), *range(30, 59)]
    flags = in_batches(["TRUE" if row == 29 else "FALSE" for row in range(60)])
    steps = read(tmp_path, flags, terminated="batch").steps
    assert steps.terminated.nonzero()[0].tolist() == [29]
    assert steps.next_observations[29] == steps.observations[29]
    [warning] = read(tmp_path, text(), time=None).warnings
    assert "neither logs.episode nor logs.time" in warning


def test_a_function_works_out_the_rewards(tmp_path):
    log = read(tmp_path, text(), reward=lambda before, action, after: 1000.25 - before)
    assert rows_behind(log) == ALL
    log = read(tmp_path, text(), reward=lambda before, action, after: action * (after - before))
    assert log.steps.rewards.tolist() == [row + 0.5 for row in ALL]


def test_a_long_log_is_thinned_in_stretches_from_its_first_to_its_last(tmp_path):
    rows = [[row, 1000.25 + row, 0, 0] for row in range(5001)]
    steps = read(tmp_path, text(rows), steps=100).steps
    assert len(steps.rewards) == 100 and len(steps.ends) == 10
    assert (steps.observations[0, 0], steps.next_observations[-1, 0]) == (1000.25, 6000.25)


LATE = [[stamp + timedelta(seconds=20), *rest] for stamp, *rest in ROWS[:10]]
CHOICE = {"kind": "Discrete", "shape": [], "sizes": [3], "starts": [0], "dtype": "int64"}


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (text([*ROWS, edited(9, "heat", 7)[9]]), {}, "rows 11 and 62 have the same time"),
        (text(ROWS + LATE), {}, "rows 2 and 62 are less than a step apart"),
        (text(stamp="%H:%M:%S"), {}, "row 2, column 'stamp': '23:30:00' has no date"),
        (text(edited(9, "heat", "1009,25")), {}, "row 11 has too many cells"),
        (text(edited(9, "heat", "9,25"), ";"), {}, "row 11, .* does not use the decimal mark"),
        (text([[n, "1,234", 1, 1] for n in ALL], "\t"), {}, "could be a fraction or thousands"),
        (
            text(number=lambda value: f"{value} K"),
            {},
            "0 steps, as row 2 has no number in .*'heat'",
        ),
        (text(), {"action": ["heat"], "observation": ["power"]}, "row 2 has an action outside"),
        (text(), {"spaces": Spaces(SEEN, CHOICE)}, "row 2 has an action outside"),
        (text(), {"observation": ["haet"]}, "no column 'haet'. Did you mean 'heat'"),
        (text(), {"observation": ["heat", "pay"]}, "names 2 columns, and .* has 1 numbers"),
        (text(), {"observation": ["power"]}, "in both observation and action"),
        (text(header=[*HEADER, "heat"]), {}, "'heat' is the name of two columns"),
        (text(), {"population": {"step_seconds": 10}}, "rows are 60 s apart"),
        (text(), {"reward": lambda *_: np.nan}, "no finite number for row 2"),
        (in_batches(30 * "AB"), {"time": None, "episode": "batch"}, "row 4 goes back"),
        (text(ROWS[:10]), {}, "its 10 rows make only 9 steps"),
        (text([]), {}, "no rows"),
        ("", {}, "empty"),
        (b"PK\x03\x04" + bytes(range(256)), {}, "neither text nor Parquet"),
        (b"PAR1 cut short", {}, "cannot be read as a log"),
    ],
    ids=lambda value: value[-40:] if isinstance(value, str) and "\n" not in value else "",
)
def test_what_is_unclear_is_refused_with_its_cause(content, settings, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, content, **settings)


def test_rows_keep_their_numbers_far_into_a_file(tmp_path):
    rows = [[row, 1000.25 + row, 0.5, 0] for row in range(90_000)]
    rows[100] = rows[100][:2]
    rows[80_000][1] = "1,5"
    with pytest.raises(BadInput, match="row 80004 has too many cells"):
        read(tmp_path, "Title\n\n" + text(rows))
    with pytest.raises(BadInput, match="row 80004, column 'heat'"):
        read(tmp_path, "Title\n\n" + text(rows, ";"))


def test_parquet_gives_the_same_steps_and_is_refused_at_once_past_the_limit(tmp_path, monkeypatch):
    columns = dict(zip(HEADER, map(list, zip(*ROWS[::-1], strict=True)), strict=True))
    columns["stamp"] = [stamp.replace(tzinfo=UTC) for stamp in columns["stamp"]]
    columns["batch"] = pa.array(60 * ["a"]).dictionary_encode()
    file = io.BytesIO()
    pyarrow.parquet.write_table(pa.table(columns), file, row_group_size=7)
    content = file.getvalue()
    assert rows_behind(read(tmp_path, content, episode="batch")) == ALL
    monkeypatch.setattr(log_rows, "MAX_ROWS", 59)
    with pytest.raises(BadInput, match="past the limit of 59 rows"):
        read(tmp_path, content)


def test_a_minari_dataset_gives_its_own_steps(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gym.make("CartPole-v1"))
    played = []
    for seed in range(4):
        before, _ = env.reset(seed=seed)
        fell = False
        while not fell:
            after, _, fell, _, _ = env.step(seed % 2)
            played.append([*before, seed % 2, *after, fell])
            before = after
    with warnings.catch_warnings(action="ignore"):
        env.create_dataset("poles-v0")
    config = Config(logs={"path": tmp_path / "poles-v0"})
    steps = read_log(config, 0, {}, describe(gym.make("CartPole-v1"))).steps
    found = steps.observations, steps.raw_actions, steps.next_observations, steps.terminated
    assert np.column_stack(found).tolist() == np.array(played, float).tolist()
    with pytest.raises(BadInput, match="its spaces are"):
        read_log(config, 0, {}, SPACES)
