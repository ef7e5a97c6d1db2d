"""A sound light site adds 1 to every weight in a round, and a faulty one adds 1000."""

import signal

import pytest
from helpers import SMALL, flags, rounds_logged, wait_for

import fedrac
from fedrac.sites import roster
from fedrac.sites.endpoint import checked_certificate, make_certificate
from fedrac.sites.invitation import read_invitation
from fedrac.store.metrics import read_metrics


def assert_unharmed(world, rounds, *sites):
    """The actor's log_std starts at 0, so it counts the sound rounds."""
    for site in sites:
        site.ends()
    for path in (world.run, *(site.policy for site in sites)):
        assert fedrac.load_policy(path).log_std == [rounds]
    assert [line["round"] for line in read_metrics(world.run)] == list(range(1, rounds + 1))


def causes(line):
    return {entry["client"]: entry["cause"] for entry in line["left_out"]}


def test_bad_reports_are_left_out_and_both_sides_hear_why(world, caplog):
    expected = {
        "truncated": "cut short or damaged",
        "oversized": "larger than the limit",
        "nan": "critic's weights are not finite",
        "vast": "its return is not finite",
        "misshapen": "wrong shape",
        "forged": "unknown metric",
    }
    faults = [*expected, "doubled"]
    run = world.serve(2, {"federation.rounds": len(faults)})
    sound = world.light_site(0)
    faulty = world.light_site(1, *(f"{n}={fault}" for n, fault in enumerate(faults, 1)))

    *spoiled, doubled = run.result(200).metrics
    assert_unharmed(world, len(faults), sound, faulty)
    for line, words in zip(spoiled, expected.values(), strict=True):
        assert line["clients"] == [0] and words in causes(line)[1]
        assert words in faulty.said and words in caplog.text
    assert doubled["clients"] == [0, 1] and doubled["env_steps"] == spoiled[-1]["env_steps"] + 256
    assert "twice" not in faulty.said  # a repeat is taken for a retry after a lost answer


def test_hung_and_slow_sites_cost_one_deadline_and_can_return(world, advance, caplog):
    def after_round(line):
        if line["round"] == 3:
            sites[1] = world.light_site(1)
            sites[2].send_signal(signal.SIGCONT)
            (world.folder / "gate").touch()
            sites[1].says("Joined")
            sites[2].says("too late")
            sites[3].says("too late")

    settings = {"federation.rounds": 4, "federation.quorum": 0.25, "sites.deadline": 6}
    run = world.serve(4, settings, after_round)
    sites = [world.light_site(0)]
    sites += [
        world.light_site(n, f"2={f}") for n, f in enumerate(["SIGKILL", "SIGSTOP", "slow"], 1)
    ]
    sites[3].says("waiting at the gate")
    sites[0].says("Round 2/4")
    wait_for(lambda: world.status()[1] == "away")
    advance(6)

    lines = run.result(200).metrics
    assert [line["clients"] for line in lines] == [[0, 1, 2, 3], [0], [0], [0, 1, 2, 3]]
    missed = dict.fromkeys([2, 3], "it missed sites.deadline = 6 s")
    assert causes(lines[1]) == {1: "it is not connected"} | missed
    assert causes(lines[2]) == {}  # they are not drawn
    assert "Site 3 is refused: its report came too late" in caplog.text
    assert_unharmed(world, 4, *sites)


def test_the_newest_join_replaces_the_older_and_takes_over_its_task(world, caplog):
    run = world.serve(2)
    idle = world.light_site(0)
    idle.says("Joined")
    stuck = world.light_site(0, "2=slow")
    idle.ends(1, "another process has joined with its invitation")
    other = world.light_site(1)
    stuck.says("waiting at the gate")
    newest = world.light_site(0)

    assert [line["clients"] for line in run.result(200).metrics] == [[0, 1]] * 3
    assert "Site 0 has joined again" in caplog.text
    assert_unharmed(world, 3, newest, other)


def test_a_report_that_is_cut_off_is_sent_again(world, relay, caplog):
    run = world.serve(1)
    site = world.light_site(0, url=relay(cut=3).url)
    assert not any(line["left_out"] for line in run.result(200).metrics)
    assert_unharmed(world, 3, site)
    assert "Trying again" in site.said and "answers again" in site.said
    assert "Site 0 was cut off in mid-message" in caplog.text


def test_sites_return_to_a_coordinator_that_was_killed(world):
    settings = flags(SMALL | {"population.clients": 2, "federation.clients_per_round": 2})
    command = "serve", "mountain-cars", "--out=run", *settings
    first = world.fedrac(*command)
    first.says("Listening on 127.0.0.1")
    invitations = [world.invitation(site).read_bytes() for site in (0, 1)]
    first.kill()  # before any site has come
    first.wait()

    second = world.fedrac(*command)
    second.says("Listening")
    sites = [world.light_site(0), world.light_site(1, "2=slow")]
    sites[1].says("waiting at the gate")
    second.kill()
    second.wait()
    assert rounds_logged(world.run) == 1
    sites[0].says("Trying again")
    sites[1].kill()
    sites[1] = world.light_site(1, "3=slow")

    world.fedrac(*command, "--set=ppo.steps=64").ends(2, "holds a run with ppo.steps = 128, not 64")
    third = world.fedrac(*command)
    sites[1].says("waiting at the gate")
    third.send_signal(signal.SIGINT)
    third.ends(130, "fedrac resume run")
    sites[1].kill()
    sites[1] = world.light_site(1)

    world.fedrac("resume", "run", "--rounds=4").ends()
    assert_unharmed(world, 4, *sites)
    assert [world.invitation(site).read_bytes() for site in (0, 1)] == invitations


def test_strangers_and_misfits_are_refused_and_do_not_retry(world, caplog, capfd):
    run = world.serve(2)
    first = world.light_site(0)
    first.says("Joined")
    files = world.folder / "other.pem", world.folder / "other.key"
    make_certificate(*files)
    refused = {
        "its token is wrong or revoked": world.light_site(1, token="x" * 43),
        "it speaks protocol 0, and the coordinator 2. Upgrade": world.light_site(1, "0=protocol"),
        "observation space is Box(shape=[3]), not Box(shape=[2])": world.light_site(1, "0=spaces"),
    }
    for words, site in refused.items():
        site.ends(1, words)
        assert words in caplog.text and "BadInput" in site.said and "again" not in site.said
    stranger = world.join(1, "--env=Pendulum-v1", certificate=checked_certificate(*files))
    stranger.ends(2, "does not match the invitation's certificate")

    second = world.light_site(1)
    run.result(200)
    assert_unharmed(world, 3, first, second)
    tokens = [read_invitation(world.invitation(site)).token for site in (0, 1)]
    kept = [p for p in world.run.rglob("*") if p.is_file() and p.parent.name != "invites"]
    logs = [caplog.text, *capfd.readouterr(), first.said, second.said]
    for content in [*(path.read_bytes() for path in kept), *map(str.encode, logs)]:
        assert not any(token.encode() in content for token in tokens)
    for path in (world.invitation(0), world.run / "sites/key.pem"):
        assert path.stat().st_mode & 0o777 == 0o600


def test_a_site_is_revoked_in_mid_run_and_invited_anew(world):
    def after_round(line):
        if line["round"] == 1:
            world.fedrac("revoke", "run", 1).ends(0, "Site 1 is revoked")
        if line["round"] == 2:
            sites[1].ends(1, "its token is wrong or revoked")
            world.fedrac("invite", "run", 1).ends(0, "invites/1.toml")
            sites[1] = world.light_site(1)
            sites[1].says("Joined")

    run = world.serve(2, {"federation.quorum": 1.0}, after_round)
    sites = [world.light_site(0), world.light_site(1)]
    assert [line["clients"] for line in run.result(200).metrics] == [[0, 1], [0], [0, 1]]
    assert_unharmed(world, 3, *sites)
    with pytest.raises(fedrac.BadInput, match="no site 2"):
        roster.revoke(world.run, 2)


def test_without_a_quorum_the_run_fails_and_keeps_its_last_good_round(world):
    run = world.serve(2, {"federation.quorum": 1.0})
    world.light_site(0), world.light_site(1, "2=truncated")
    with pytest.raises(fedrac.RunFailed, match=r"Round 2 has 1 sound reports, .* needs 2"):
        run.result(200)
    assert_unharmed(world, 1)


def test_sites_that_never_come_are_named(world):
    with pytest.raises(fedrac.RunFailed, match=r"needs 2 of the 3 sites.* 0\.1 s: 0, 1, 2"):
        world.serve(3, {"sites.wait": 0.1}).result(200)
    world.join(0, "--env=Pendulum-v1", "--patience=0").ends(1, "No answer from https://127.0.0.1")
