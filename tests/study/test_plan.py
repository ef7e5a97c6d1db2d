import tomllib

import pytest

from fedrac.core.errors import BadInput
from fedrac.presets import STUDIES, preset_names
from fedrac.study.arms import expand
from fedrac.study.plan import plan_study
from fedrac.study.spec import read_spec

GRID = """
[study.grid]
"federation.strategy" = ["fedavg", "scaffold"]
federation.order = ["critic-first", "actor-first"]
"""
ARMS = """
[[study.arms]]
name = "dotted"
"ppo.gae_lambda" = 0.5
[[study.arms]]
name = "nested"
ppo = { gae_lambda = 0.0 }
"""


def named_pairs(manifest):
    return [(manifest.arms[a].label, manifest.arms[b].label) for a, b in manifest.pairs]


def test_a_grid_is_compared_along_the_order_with_all_else_equal(plan):
    manifest, _ = plan(GRID)
    assert named_pairs(manifest) == [
        ("fedavg, actor-first", "fedavg, critic-first"),
        ("scaffold, actor-first", "scaffold, critic-first"),
    ]


def test_another_axis_and_baseline_can_be_named(plan):
    manifest, _ = plan(GRID, {"study.compare": "federation.strategy", "study.baseline": "scaffold"})
    assert named_pairs(manifest) == [
        ("fedavg, critic-first", "scaffold, critic-first"),
        ("fedavg, actor-first", "scaffold, actor-first"),
    ]


@pytest.mark.parametrize(("seeds", "expected"), [(2, [7, 8]), ([30, 4], [30, 4])])
def test_every_arm_runs_on_one_seed_before_any_on_the_next(plan, seeds, expected):
    _, jobs = plan(f"seed = 7\n{GRID}", {"study.seeds": seeds})
    assert [job.config.seed for job in jobs] == [seed for seed in expected for _ in range(4)]
    assert len({job.path for job in jobs}) == 8


def test_named_arms_multiply_with_a_grid_of_lists(plan):
    grid = '[study.grid]\n"ppo.actor_hidden" = [[8], [8, 4]]'
    manifest, jobs = plan(ARMS + grid, {"study.seeds": 1})
    assert [(job.config.ppo.gae_lambda, job.config.ppo.actor_hidden) for job in jobs] == [
        (0.5, [8]),
        (0.5, [8, 4]),
        (0.0, [8]),
        (0.0, [8, 4]),
    ]
    assert named_pairs(manifest)[0] == ("nested, actor_hidden=[8]", "dotted, actor_hidden=[8]")


def test_overrides_reach_every_arm_and_the_grid_itself(plan):
    settings = {"federation.rounds": 5, "study.grid.federation.order": ["two-stage"]}
    _, jobs = plan(f"{GRID}{ARMS}federation.rounds = 60", settings)
    assert {(j.config.federation.rounds, j.config.federation.order) for j in jobs} == {
        (5, "two-stage")
    }


ARM = '[[study.arms]]\nname = "a"\n'


@pytest.mark.parametrize(
    ("design", "overrides", "expected"),
    [
        (ARM + "population.kwargs.road = { lanes = 1 }", {}, {"lanes": 1}),
        ('[study.grid]\n"population.kwargs.road" = [{ lanes = 1 }]', {}, {"lanes": 1}),
        ("", {"population.kwargs.road": {"lanes": 1}}, {"lanes": 1}),
        (ARM + '"population.kwargs.road.lanes" = 1', {}, {"lanes": 1, "bends": 2}),
        ("[study.grid]\npopulation.kwargs.road.lanes = [1]", {}, {"lanes": 1, "bends": 2}),
    ],
)
def test_a_table_replaces_an_argument_and_a_dotted_name_sets_a_part(design, overrides, expected):
    population = {"env": lambda road: None, "kwargs": {"road": {"lanes": 3, "bends": 2}}}
    [variant] = expand(read_spec({"population": population} | tomllib.loads(design), overrides))
    assert variant.config.population.kwargs == {"road": expected}


def test_each_population_has_its_own_pairs_and_references(plan):
    manifest, _ = plan(
        f'{GRID}preset = ["mountain-cars-low", "mountain-cars-high"]',
        {"study.references": ["alone", "pooled"]},
    )
    arms = manifest.arms
    assert [arm.population for arm in arms] == 6 * ["mountain-cars-low"] + 6 * [
        "mountain-cars-high"
    ]
    assert len(manifest.pairs) == 8
    assert all(arms[a].population == arms[b].population for a, b in manifest.pairs)


def test_references_keep_the_first_arms_budget_and_drop_its_federation(plan):
    manifest, jobs = plan(
        'federation = { order = "two-stage", strategy = "scaffold", statistics = "per-client" }',
        {"study.references": ["alone", "pooled"], "study.seeds": 1, "ppo.steps": 256},
    )
    assert [job.config.federation.mode for job in jobs] == ["federated", "alone", "pooled"]
    assert {(j.config.ppo.steps, j.config.federation.clients_per_round) for j in jobs} == {(256, 6)}
    assert named_pairs(manifest) == [("alone", "two-stage"), ("pooled", "two-stage")]


def test_each_seed_can_have_its_own_clients_which_its_arms_share(plan):
    settings = {"study.vary_population": True, "study.seeds": [3, 8], "study.references": ["alone"]}
    manifest, jobs = plan(f"population.seed = 100\n{GRID}", settings)
    assert [job.config.population.seed for job in jobs] == 5 * [103] + 5 * [108]
    assert len({arm.population for arm in manifest.arms}) == 1 and len(manifest.pairs) == 3


def test_a_runs_preset_is_a_study_of_one_arm(tmp_path):
    manifest, jobs = plan_study(read_spec("mountain-cars"), tmp_path)
    assert (len(manifest.arms), manifest.pairs, len(jobs)) == (1, [], 5)


def test_a_study_preset_is_found_by_name_or_offered():
    names = preset_names(STUDIES)
    assert names and all(read_spec(name).design.seeds for name in names)
    with pytest.raises(BadInput, match="Did you mean 'mountain-cars'"):
        read_spec("mountain-car")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("study.seed = 3", "Did you mean 'study.seeds'"),
        ("seeds = 3", "Did you mean 'study.seeds'"),
        ("study = 3", "should be tables"),
        ("study.seeds = 0", "1 to 1,000 seeds"),
        ("study.seeds = true", "give a count"),
        ("study.seeds = [1, 1]", "twice"),
        ('study.references = ["aloen"]', "Did you mean 'alone'"),
        ("study.grid.ppo.gama = [0.9]", "Did you mean 'ppo.gamma'"),
        ("study.grid.ppo.gamma = [0.9, 2.0]", "In the arm 'gamma=2'"),
        ("study.grid.ppo.gamma = 0.9", "needs a list"),
        ("study.grid.ppo.gamma = []", "needs a list"),
        ("study.grid.ppo.gamma = [0.9, 0.90]", "the same settings"),
        ("study.grid.seed = [1, 2]", "study.seeds"),
        ("study.grid.ppo.actor_hidden = [64, 32]", "valid list"),
        (f"study.grid.ppo.steps = {list(range(1, 202))}", "the limit is 200"),
        (f"study.seeds = 1000\nstudy.grid.ppo.steps = {list(range(1, 12))}", "limit of 10,000"),
        ("[[study.arms]]\nppo.gamma = 0.9", "arm 1 needs name"),
        (ARMS.replace("nested", "dotted"), "two arms are named"),
        (f"{ARMS}[study.grid]\nppo.gae_lambda = [1.0]", "both in study.grid and in arm"),
        (f'[study]\ncompare = "federation.ordr"{GRID}', "Did you mean 'federation.order'"),
        (f'[study]\nbaseline = "nest"{ARMS}', "Did you mean 'nested'"),
        ('study.compare = "population.seed"\nstudy.grid.population.seed = [0, 1]', "populations"),
        ('study.primary = "finl"', "Did you mean 'final'"),
        ("study.margin = 2", "Add primary"),
        ('study = { primary = "final", margin = 0 }', "study.margin is 0"),
        ('study.primary = "failing"', "fail_below"),
        ("study.figure_width = 85", "study.figure_width is 85"),
        ("study.vary_population = true\npopulation.vary.shift.values = [0.0, 1.0]", "at random"),
        ("evaluation.every = 0", "evaluation.every"),
        ('start_from = "nowhere"', "start_from: cannot read"),
        ('population.env = "no_such_module:make"', "no module"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_input_names_its_cure(plan, text, message):
    with pytest.raises(BadInput, match=message):
        plan(text)


def test_an_override_cannot_hide_an_axis(plan):
    with pytest.raises(BadInput, match=r"set study\.grid\.federation\.order"):
        plan(GRID, {"federation.order": "two-stage"})
