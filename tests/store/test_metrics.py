import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedrac.core.errors import BadInput
from fedrac.store.metrics import MetricsLog, read_metrics

LINES = [
    json.dumps({"round": n, "eval_return": -1.5, "left_out": [], "format_version": 1}) + "\n"
    for n in (1, 2, 3)
]


def rounds_in(folder, text):
    (folder / "metrics.jsonl").write_bytes(text.encode())
    return [record["round"] for record in read_metrics(folder)]


@pytest.mark.parametrize(
    ("sound", "wrong"),
    [
        ("-1.5", "NaN"),
        ("-1.5", "1e999"),
        ("-1.5", '"-1.5"'),
        ("2,", '"2",'),
        ("2,", "true,"),
        ("2,", "1,"),
        ("[]", "[3]"),
        ("[]", "[" * 5000),
        ('"round": 2, ', ""),
        (LINES[1], "[]\n"),
        (LINES[1], "\0\0\0\n"),
    ],
    ids=lambda text: repr(text[:12]),
)
def test_damage_is_refused_with_its_line(tmp_path, sound, wrong):
    with pytest.raises(BadInput, match=r"metrics\.jsonl is damaged in line 2 .*delete that line"):
        rounds_in(tmp_path, LINES[0] + LINES[1].replace(sound, wrong) + LINES[2])


def test_an_editors_marks_and_a_half_written_line_are_no_damage(tmp_path):
    text = "\ufeff" + "".join(LINES).replace("\n", "\r\n\r\n") + '{"round": 4, "ev'
    assert rounds_in(tmp_path, text) == [1, 2, 3]


def test_a_resume_drops_what_a_power_cut_left_past_the_checkpoint(tmp_path):
    (tmp_path / "metrics.jsonl").write_text(LINES[0] + "\0\0\n" + LINES[2])
    MetricsLog(tmp_path, rounds_done=1).close()
    assert (tmp_path / "metrics.jsonl").read_text() == LINES[0]


@given(st.integers(0, 200), st.integers(0, 9), st.text('{}[]",:.-e19Nn\n\0é', max_size=4))
def test_any_edit_gives_rising_rounds_or_a_refusal(tmp_path_factory, place, length, new):
    text = "".join(LINES)
    with suppress(BadInput):
        rounds = rounds_in(
            tmp_path_factory.getbasetemp(), text[:place] + new + text[place + length :]
        )
        assert rounds == sorted(set(rounds))
