"""A study of one primary measure, from pretended runs to its tables and figures."""

import csv
import html

import matplotlib.image
import pytest
from scipy import stats

from fedrac.core.errors import BadInput
from fedrac.population.draw import draw_clients
from fedrac.report.drawing import DPI
from fedrac.store.folder import RunFolder
from fedrac.study import outputs
from fedrac.study.findings import find
from fedrac.study.folder import StudyFolder
from fedrac.study.outputs import draw_panel
from fedrac.study.results import read_results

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
    def write(figures=False, absence=True, **study):
        study = {"arms": ARMS, "primary": "final", "vary_population": True} | study
        manifest, jobs = plan("population.clients = 4\nfederation.rounds = 2", {"study": study})
        for n, job in enumerate(jobs):
            seed, arm = divmod(n, 4)
            last = None if absence and (seed, arm) == (0, 3) else 40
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
    assert {row["arm_name"] for row in clients} == {arm["name"] for arm in ARMS}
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


def caveats(study, out):
    """Each arm's, which the page and the LaTeX table must give too."""
    found = {row["arm"]: row["caveat"] for row in study.differences if row["caveat"]}
    for file in (out.report, out.latex):
        assert file.read_text(encoding="utf-8").count("Caveat:") == len(found)
    return found


@pytest.mark.parametrize(
    ("key", "value", "primary", "is_unlike"),
    [
        ("population.holdout", 0.5, "final", True),
        ("population.wrappers", ["gymnasium.wrappers:ClipAction"], "final", True),
        ("evaluation.max_steps", 7, "final", True),
        ("evaluation.every", 1, "area", True),
        ("evaluation.every", 1, "final", False),
    ],
)
def test_arms_that_are_scored_otherwise_get_a_caveat(write_up, key, value, primary, is_unlike):
    study, out, _ = write_up(
        absence=False, arms=[*ARMS[:3], ARMS[3] | {key: value}], primary=primary
    )
    words = f"the arms differ in {key}, which may itself change the score"
    assert caveats(study, out) == ({"noisy": words} if is_unlike else {})


def test_ties_on_every_seed_say_how_little_they_show(write_up):
    study, out, _ = write_up(primary="failing", fail_below=-99.0)
    assert "up to 45% of others" in caveats(study, out)["near"]  # 0.55⁵ is 5%


def test_runs_that_lack_the_primary_measure_are_counted(write_up):
    _, out, jobs = write_up(primary="median", margin=2.0)
    resumed = RunFolder(jobs[0].path)
    resumed.write_evaluation(resumed.read_evaluation() | {"round": 5})
    found = caveats(outputs.write_outputs(out), out)
    assert found["near"] == "1 of 10 finished runs have no 'median'"
    table = out.latex.read_text(encoding="utf-8")
    assert all(words in table for words in ("4 of 5", "on 4 of the seeds", "margin of $2$"))


def test_a_primary_measure_that_cannot_work_is_refused(plan):
    with pytest.raises(BadInput, match="For 5%, write"):
        plan("", {"study": {"primary": "failing", "fail_below": 0.0, "margin": 5.0}})
    with pytest.raises(BadInput, match="no verdict on 'median'"):
        plan("privacy.secure_aggregation = true", {"study.primary": "median"})


def test_a_narrow_figure_tells_its_arms_apart(plan, pretend, tmp_path):
    grid = {"ppo.critic_target": ["lambda", "monte-carlo"], "ppo.critic_epochs": [10, 30]}
    grid |= {"federation.order": ["critic-first", "actor-first"]}
    study = {"grid": grid, "seeds": 1, "primary": "final", "figure_width": 3.3}
    manifest, jobs = plan("federation.rounds = 1", {"study": study})
    for job in jobs:
        pretend(job, [1.0])
    [panel] = find(manifest, read_results(StudyFolder(tmp_path / "out"), manifest))
    figures = dict(draw_panel(panel, manifest.reporting))
    for kind, rungs in (("differences", 4), ("scores", 8)):
        [axes] = figures[kind].axes
        assert len({label.get_text() for label in axes.get_yticklabels()}) == rungs
