"""Neither side loses a file that is the user's, and only a site's owner reads the site's."""

import shutil
import socket

import pytest
from certificates import issued_certificate
from helpers import small, small_on, train_here, wait_for

import fedrac
from fedrac.config import load_config
from fedrac.runs.serve import serve
from fedrac.sites import roster
from fedrac.sites.backend import Endpoint
from fedrac.sites.invitation import read_invitation
from fedrac.store.metrics import read_metrics

ONE_ROUND = {"federation.rounds": 1}
NOBODY_COMES = {"sites.wait": 0.01}


@pytest.fixture(autouse=True)
def in_the_worlds_folder(world, monkeypatch):
    monkeypatch.chdir(world.folder)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name[0] != ".")
    return {path: path.read_bytes() for path in files}


def plant(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    return path


def serve_one_round(world, endpoint=None, settings=None, **options):
    run = world.serve(1, ONE_ROUND | (settings or {}), endpoint=endpoint)
    out = world.site_here(0, **options).result(200)
    run.result(200)
    return out


def test_serve_keeps_the_settings_file_that_it_was_given(world):
    (file := world.folder / "config.toml").write_text("[population]\nclients = 2  # mine\n")
    before = contents(world.folder)
    with pytest.raises(fedrac.BadInput, match="highest port"):
        Endpoint(port=84430)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(fedrac.BadInput):
        serve(load_config(file), world.folder, Endpoint(port=taken.getsockname()[1]))
    assert contents(world.folder) == before


def test_serve_keeps_a_finished_run_that_has_lost_its_checkpoint(world):
    serve_one_round(world)
    (world.run / "checkpoint.safetensors").unlink()
    before = contents(world.run)
    assert isinstance(world.serve(1, NOBODY_COMES).exception(200), fedrac.BadInput)
    assert contents(world.run) == before


@pytest.mark.parametrize(
    "name",
    [
        *("invites", "invites/1.toml", "sites", "sites/key.pem", "sites/certificate.pem"),
        *("sites/roster.json", "sites/status.json", "sites/identity.json", "sites/.lock"),
    ],
)
def test_serve_refuses_a_folder_where_it_would_overwrite_the_users_file(world, name):
    own = plant(world.run / name)
    with pytest.raises(fedrac.BadInput, match=own.name):
        serve(small(NOBODY_COMES), world.run)
    assert own.read_text() == "mine"
    assert not (world.run / "invites/0.toml").exists()


def test_invite_and_revoke_leave_the_users_file_in_the_invitations_folder(world):
    assert isinstance(world.serve(2, NOBODY_COMES).exception(200), fedrac.RunFailed)
    replaced, ahead = plant(world.invitation(1)), plant(world.invitation(2))
    for site in (1, None):
        with pytest.raises(fedrac.BadInput, match="is not this run's"):
            roster.invite(world.run, site)
    for site in (0, 1):
        roster.revoke(world.run, site)
    assert replaced.read_text() == ahead.read_text() == "mine"
    assert not world.invitation(0).exists()


def test_a_local_run_resumes_locally_where_a_serve_was_once_begun(world):
    assert isinstance(world.serve(1, NOBODY_COMES).exception(200), fedrac.RunFailed)
    train_here(small_on("tanks:Tank", ONE_ROUND), world.run)
    assert not roster.is_served(world.run)
    assert len(fedrac.resume(world.run, rounds=2, workers=1, progress=False).metrics) == 2


def test_two_runs_with_one_certificate_have_a_folder_each_at_a_site(world):
    endpoint = issued_certificate(world.folder, 30)
    first = serve_one_round(world, endpoint).read_bytes()
    kept = contents(world.folder / "site-0")
    world.run = world.folder / "second"
    second = serve_one_round(world, endpoint, {"seed": 1}).read_bytes()
    assert first != second and contents(world.folder / "site-0") == kept
    assert (world.folder / "site-0/policy.safetensors").read_bytes() == first
    assert (world.folder / "site-0-2/policy.safetensors").read_bytes() == second


def test_a_run_begun_afresh_under_the_old_invitations_is_another_run(world):
    serve_one_round(world)
    kept, invitation = contents(world.folder / "site-0"), world.invitation(0).read_bytes()
    for path in world.run.iterdir():
        if path.name not in ("sites", "invites"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    serve_one_round(world, settings={"seed": 1})
    assert world.invitation(0).read_bytes() == invitation
    assert contents(world.folder / "site-0") == kept and (world.folder / "site-0-2").is_dir()


def test_a_renewed_certificate_keeps_the_port_the_token_and_the_sites_folder(world):
    serve_one_round(world, issued_certificate(world.folder, 30))
    old = read_invitation(world.invitation(0))
    run = world.serve(1, {"federation.rounds": 2}, endpoint=issued_certificate(world.folder, 60))
    wait_for(lambda: run.done() or read_invitation(world.invitation(0)) != old)
    world.site_here(0).result(200)
    run.result(200)
    new = read_invitation(world.invitation(0))
    assert (new.url, new.token) == (old.url, old.token)
    assert [line["round"] for line in read_metrics(world.folder / "site-0")] == [1, 2]
    assert not (world.folder / "site-0-2").exists()


def test_join_overwrites_only_the_file_that_it_is_given(world):
    run = world.serve(1, ONE_ROUND)
    default = plant(world.folder / "policy.safetensors")
    assert "Give --out FILE" in str(world.site_here(0).exception(200))
    named = plant(world.folder / "named.safetensors")
    planted = [default, plant(world.folder / "named-site-0/notes.txt")]
    for name in ("config.toml", "clients.json", "metrics.jsonl", "site.json", "best.safetensors"):
        planted.append(plant(world.folder / f"with-{name}" / name))
        refused = world.site_here(0, {"site.folder": planted[-1].parent}, named)
        assert f"{name} is in the way" in str(refused.exception(200))
    world.site_here(0, out=named).result(200)
    run.result(200)
    assert [path.read_text() for path in planted] == ["mine"] * 7
    assert named.read_bytes() == (world.folder / "named-site-0-2/policy.safetensors").read_bytes()


def test_the_default_out_is_never_another_runs_policy(world, monkeypatch):
    local = train_here(small_on("tanks:Tank", ONE_ROUND), world.folder / "local").folder
    monkeypatch.chdir(local)
    before, run = contents(local), world.serve(1, ONE_ROUND)
    assert "belongs to the run in this directory" in str(world.site_here(0).exception(200))
    assert contents(local) == before
    world.site_here(0, out=world.folder / "named").result(200)
    run.result(200)


@pytest.mark.parametrize("is_shared", [False, True])
def test_only_its_owner_reads_a_sites_files(world, is_shared):
    folder = world.folder / "kept"
    notes = [plant(folder / "notes.txt")] if is_shared else []
    own = {"site.folder": folder, "population.kwargs": {"gain": 1.2345}}
    run = world.serve(1, ONE_ROUND)
    out = world.site_here(0, own).result(200)
    run.result(200)
    files = [path for path in (out, *folder.iterdir()) if path not in notes]
    assert "1.2345" in (folder / "config.toml").read_text()
    assert {path.stat().st_mode & 0o077 for path in files} == {0}
    assert bool(folder.stat().st_mode & 0o077) == is_shared


def test_an_out_that_the_user_has_opened_to_others_stays_so(world):
    plant(out := world.folder / "deployed").chmod(0o640)
    serve_one_round(world, out=out)
    assert out.stat().st_mode & 0o777 == 0o640 and fedrac.load_policy(out)
