import csv
import html
import io
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedrac.cli.inspect import report
from fedrac.core.errors import BadInput
from fedrac.study.findings import find
from fedrac.study.folder import StudyFolder, write_failure
from fedrac.study.outputs import curve_rows, write_outputs
from fedrac.study.results import read_results
from fedrac.study.tables import to_csv

HOSTILE = '=1+<script>alert("$\\frac{$")</script>'


def read_csv(path):
    return list(csv.DictReader(io.StringIO(path.read_text(encoding="utf-8"))))


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return StudyFolder(tmp_path / "out")


def test_a_partial_study_with_awkward_labels_is_written_up(plan, pretend, out):
    arms = [{"name": "_base"}, {"name": HOSTILE, "ppo.gamma": 0.5}]
    settings = {"study.arms": arms, "study.references": ["alone"], "federation.rounds": 2}
    manifest, jobs = plan("", settings)
    out.write_manifest(manifest)
    for seed, gain in enumerate([9, 10, 11, 10, 10]):
        base, other, alone = jobs[3 * seed : 3 * seed + 3]
        pretend(base, [0, 100 * seed])
        pretend(other, [-gain, 100 * seed + gain])
        pretend(alone, [1, 2] if seed == 0 else [1])
    write_failure(jobs[-1].path, "<b>it broke</b>")
    out.figures.mkdir()
    out.claim_outputs().write(out.figures / "7-curves.png", b"")
    (out.figures / "mine.png").touch()

    report(out.path)

    summary = read_csv(out.summary)
    assert [row["status"] for row in summary] == 11 * ["done"] + 3 * ["unfinished"] + ["failed"]
    facts = [summary[6][name] for name in ("seed", "final", "area", "worst", "steps", "bytes")]
    assert (summary[6]["arm"], facts) == (
        f"'{HOSTILE}",
        ["1", "110.0", "50.0", "103", "200", "100"],
    )
    assert summary[-1]["final"] == ""

    final, area, worst, *against_alone = read_csv(out.differences)
    assert [row["verdict"] for row in (final, area, worst)] == [
        "better",
        "not distinguishable",
        "better",
    ]
    half = 4.851 * (0.5 / 5) ** 0.5  # t(1 − 0.025/6, 4), for the six verdicts of the page
    assert (float(final["low"]), float(final["high"])) == pytest.approx(
        (10 - half, 10 + half), abs=1e-3
    )
    assert {(row["seeds"], row["low"]) for row in against_alone} == {("1", "")}

    page = out.report.read_text(encoding="utf-8")
    assert "<script" not in page and "<b>it broke" not in page
    for words in (HOSTILE, "<b>it broke</b>", "3 unfinished runs", "trains on 24,576 steps"):
        assert words in html.unescape(page)
    assert set(re.findall(r'(?:src|href)="(\w+):', page)) == {"data"}
    assert page.count("<img") == 3

    figures = {file.name: file.read_bytes()[:4] for file in out.figures.iterdir()}
    assert figures == {"mine.png": b""} | {
        f"1-{kind}.{suffix}": start
        for kind in ("curves", "differences", "scores")
        for suffix, start in (("png", b"\x89PNG"), ("pdf", b"%PDF"))
    }


def test_a_study_that_has_not_begun_has_a_page(plan, out):
    manifest, _ = plan('study.references = ["pooled"]')
    out.write_manifest(manifest)
    study = write_outputs(out)
    assert {(row["status"], row["final"]) for row in study.summary} == {("unfinished", None)}
    assert "0 of 10" in out.report.read_text(encoding="utf-8")


def test_many_arms_are_drawn_a_few_at_a_time_beside_their_baseline(plan, pretend, out):
    grid = {"study.grid.ppo.epochs": list(range(1, 9)), "study.grid.ppo.gamma": [0.1, 0.2, 0.3]}
    manifest, jobs = plan("study.seeds = 1\nfederation.rounds = 1", grid)
    for job in jobs:
        pretend(job, [1.0])
    [panel] = find(manifest, read_results(out, manifest))
    rows = [[outcome.arm.place for outcome in row] for row in curve_rows(panel)]
    assert [[place["ppo.epochs"] for place in row] for row in rows] == 3 * [
        list("123456"),
        list("178"),
    ]
    assert all(len({place["ppo.gamma"] for place in row}) == 1 for row in rows)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "newer fedrac"),
        ({"format_version": None}, "damaged"),
        ({"pairs": [[0, 9]]}, "damaged"),
        ({"arms": []}, "damaged"),
    ],
)
def test_a_newer_or_damaged_study_is_refused(plan, out, change, message):
    out.write_manifest(plan("")[0])
    out.manifest.write_text(json.dumps(json.loads(out.manifest.read_text()) | change))
    with pytest.raises(BadInput, match=message):
        write_outputs(out)


@given(st.text('=+-@a1,;" \t\r\n', max_size=8))
def test_no_label_becomes_a_formula_or_a_second_row(label):
    [_, [cell, _]] = csv.reader(io.StringIO(to_csv([{"arm": label}]), newline=""))
    is_number = re.fullmatch(r"[+-]?1+", cell)
    pieces = re.split(r"[;\t\n]", cell)
    assert is_number or not any(piece.strip().startswith(tuple("=+-@")) for piece in pieces)
    assert cell.replace("'", "") == label.replace("\r\n", "\n").replace("\r", "\n")
