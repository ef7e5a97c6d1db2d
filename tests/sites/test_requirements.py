"""No setting of a served run is dropped in silence: a site is held to it, or the run is refused."""

import pytest
from helpers import small

from fedrac import BadInput, Config
from fedrac.config import Population
from fedrac.config.checks import refusal
from fedrac.runs.serve import KEPT, LEFT_TO_SITES, serve
from fedrac.sites.participant import with_flags
from fedrac.sites.settings import decode_settings, encode_settings
from fedrac.store.folder import RunFolder

STACK = {"name": "gymnasium.wrappers:FrameStackObservation", "stack_size": 2}
ONE_ROUND = {"federation.rounds": 1, "evaluation.every": 0}


def at_a_site(run, **own):
    sent = encode_settings(Config(population=run), 0)
    return decode_settings(sent, Config(population={"env": "Pendulum-v1"} | own))[1].population


def test_serve_knows_what_to_do_with_each_setting_of_the_population():
    describe_the_fleet = {"clients", "table", "table_encoding", "name_column", "names"}
    describe_the_fleet |= {"added", "revoked", "context_ranges"}
    assert set(Population.model_fields) == {*KEPT, *LEFT_TO_SITES, *describe_the_fleet}


def test_a_site_takes_over_the_runs_timeout_and_slow_paths_and_both_sides_allowances():
    run = {"timeout": 5, "fast_paths": False, "allow": ["ignored-seed"]}
    own = at_a_site(run, allow=["shared-state"])
    assert (own.timeout, own.fast_paths) == (5, False)
    assert own.allow == ["ignored-seed", "shared-state"]
    assert at_a_site(run, timeout=2).timeout == 2
    assert at_a_site({}, timeout=500).timeout == 500


@pytest.mark.parametrize(
    ("run", "own", "words"),
    [
        ({"keep_alive": True}, {}, "add: --keep-alive"),
        ({"timeout": 5}, {"timeout": 9}, "Leave --timeout out"),
        ({"wrappers": [STACK]}, {}, "FrameStackObservation, and this site's --wrapper does not"),
        ({"wrappers": [STACK]}, {"wrappers": [STACK | {"stack_size": 3}]}, "other arguments"),
    ],
)
def test_a_site_that_departs_from_the_run_is_refused(run, own, words):
    with pytest.raises(BadInput, match=words):
        at_a_site(run, **own)


def test_a_wrappers_module_and_arguments_never_travel():
    secret = {"name": "plant_module:Centre", "key": "sesame"}
    sent = encode_settings(Config(population={"wrappers": [secret]}), 0)
    assert b"plant_module" not in sent and b"sesame" not in sent
    own = [STACK, secret | {"name": "copied:Centre"}]
    assert at_a_site({"wrappers": [secret]}, wrappers=own).wrappers == own


def test_a_served_run_keeps_its_requirements_and_holds_a_site_to_them(world):
    required = {"population.keep_alive": True, "population.wrappers": [STACK]}
    run, out = world.serve(1, ONE_ROUND | required | {"population.timeout": 50}), world.folder / "a"
    assert "--keep-alive" in str(world.site_here(0, out=out).exception(200))
    world.site_here(0, required, out).result(200)
    for folder in (run.result(200).folder, world.folder / "a-site-0"):
        kept = RunFolder(folder).read_config().population
        assert (kept.keep_alive, kept.timeout, kept.wrappers) == (True, 50, [STACK])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"population.context": ["size"]}, "context 'size' has no range"),
        ({"population.context": ["size"], "population.kwargs": {"size": 50}}, "has no range"),
        ({"site.max_noise": 0.1}, "join with --max-noise"),
    ],
)
def test_serve_refuses_what_it_cannot_hold_a_site_to(tmp_path, settings, words):
    with pytest.raises(BadInput, match=words):
        serve(small(settings), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_site_whose_context_would_be_taken_for_another_is_refused(world):
    ranges = {"population.context_ranges": {"gain": {"uniform": [-1, 1]}}}
    run = world.serve(1, ONE_ROUND | ranges | {"population.context": ["gain"]})
    out = world.folder / "a"
    far = world.site_here(0, {"population.kwargs": {"gain": 50.0}}, out)
    assert "--allow context-range" in str(far.exception(200))
    world.site_here(0, {"population.kwargs": {"gain": 1.5}}, out).result(200)
    run.result(200)


def test_a_site_is_told_the_flag_that_overrules_a_check():
    message = with_flags(str(refusal("ignored-seed", "Set population.keep_alive = true.")))
    assert "--keep-alive" in message and "--allow ignored-seed" in message
    assert "population" not in message
