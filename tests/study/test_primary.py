"""A study of one primary measure, from pretended runs to its tables and figures."""

import csv
import html

import matplotlib.image
import pytest
from scipy import stats

from fedrac.population.draw import draw_clients
from fedrac.report.drawing import DPI
from fedrac.study import outputs
from fedrac.study.folder import StudyFolder

ARMS = [
    {"name": "$5 & 10%"},
    {"name": r"$\lambda = 0.5$", "ppo.gae_lambda": 0.5},
    {"name": "near", "ppo.gae_lambda": 0.6},
    {"name": "noisy", "ppo.gae_lambda": 0.7},
]
GAINS = [[0] * 5, [9, 10, 11, 10, 10], [0.1, -0.1, 0.2, -0.2, 0], [9, -7, 12, 3, -2]]


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def write_up(plan, pretend, tmp_path, monkeypatch):
    def write(figures=False, **study):
        study = {"arms": ARMS, "primary": "final", "vary_population": True} | study
        manifest, jobs = plan("population.clients = 4\nfederation.rounds = 2", {"study": study})
        for n, job in enumerate(jobs):
            seed, arm = divmod(n, 4)
            last = None if (seed, arm) == (0, 3) else 40
            pretend(job, [0, 100 * seed + GAINS[arm][seed]], [-30 + 20 * arm, 1, 5, last])
        (out := StudyFolder(tmp_path / "out")).write_manifest(manifest)
        if not figures:
            monkeypatch.setattr(outputs, "draw_panel", lambda *_: [])
        return outputs.write_outputs(out), out, jobs

    return write


def test_verdicts_are_corrected_over_the_primary_measure_alone(write_up):
    study, out, _ = write_up(margin=1.0)
    finals = [row for row in study.differences if row["measure"] == "final"]
    assert [(row["verdict"], row["conclusion"], row["comparisons"]) for row in finals] == [
        ("better", "better", 3),
        ("not distinguishable", "equivalent", 3),
        ("not distinguishable", "inconclusive", 3),
    ]
    corrected = stats.ttest_1samp(GAINS[3], 0).confidence_interval(1 - 0.05 / 3)
    assert (finals[2]["low"], finals[2]["high"]) == pytest.approx(corrected)
    assert [row["seeds_needed"] for row in finals] == [None, None, 74]  # for an effect of 0.386

    worst = next(row for row in study.differences if row["measure"] == "worst")
    plain = stats.ttest_1samp(GAINS[1], 0).confidence_interval(0.95)
    assert (worst["low"], worst["high"]) == pytest.approx(plain)
    assert (worst["verdict"], worst["conclusion"], worst["comparisons"]) == (None, None, 1)
    assert "needs about 74 seeds" in out.report.read_text(encoding="utf-8")


def test_the_long_tables_hold_every_evaluation_and_each_seeds_own_clients(write_up):
    study, out, jobs = write_up(fail_below=2.0)
    first = study.summary[0]
    assert (first["median"], first["failing"], first["clients_scored"]) == (3, 0.5, 4)
    assert [row["population_seed"] for row in study.summary[:5]] == [0, 1, 2, 3, 4]

    curves = [row for row in read_csv(out.curves) if (row["arm"], row["seed"]) == ("noisy", "1")]
    assert [[row[name] for name in ("round", "steps", "bytes", "return")] for row in curves] == [
        ["1", "100", "50", "0"],
        ["2", "200", "100", "93"],
    ]
    clients = read_csv(out.clients)
    assert len(clients) == 4 * 5 * 4
    for seed in range(5):
        shifts = [float(r["params.shift"]) for r in clients[4 * seed : 4 * seed + 4]]
        assert shifts == [params["shift"] for params in draw_clients(jobs[4 * seed].config)]
    assert len({row["params.shift"] for row in clients} - {""}) == 5 * 4


def test_a_score_over_part_of_the_fleet_says_so_everywhere(write_up):
    study, out, _ = write_up()
    words = "of 3 to 4 in 4 clients"
    assert [(row["clients_scored"], row["clients"]) for row in study.summary[15:17]] == [
        (3, 4),
        (4, 4),
    ]
    assert {row["coverage"] for row in study.differences} == {None, f"noisy: {words}"}
    [absent] = (row for row in read_csv(out.clients) if row["left_out"])
    assert (absent["client"], absent["return"], absent["left_out"]) == ("3", "", "hung")
    for file in (out.latex, out.report):
        assert f"noisy ({words})" in html.unescape(file.read_text(encoding="utf-8"))


def test_the_latex_table_and_narrow_figures_keep_text_and_math_apart(write_up):
    _, out, _ = write_up(figures=True, figure_width=3.25)
    row = r"$\lambda = 0.5$ & 5 & $210$ [$13.3$, $407$] & \$5 \& 10\% & $+10.0$ [$+8.75$, $+11.3$]"
    assert rf"{row} & better \\" in out.latex.read_text(encoding="utf-8").splitlines()
    widths = [matplotlib.image.imread(png).shape[1] for png in out.figures.glob("*.png")]
    assert widths == 3 * [3.25 * DPI]
