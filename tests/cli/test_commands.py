import json
import subprocess
import sys

import imageio.v2 as imageio
import pytest
from helpers import SMALL, TESTS, cli, flags, small, small_on, train_here

import fedrac


@pytest.fixture(scope="module")
def cars(tmp_path_factory):
    return train_here(small({"evaluation.max_steps": 12}), tmp_path_factory.mktemp("cars"))


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "fedrac", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"jax", "numpy", "gymnasium", "pydantic", "matplotlib"}


def test_a_printed_preset_trains_and_says_what_next(tmp_path):
    assert "mountain-cars-600" in cli("presets").stdout
    (tmp_path / "cars.toml").write_text(cli("presets", "mountain-cars").stdout)
    result = cli("train", "cars.toml", *flags(SMALL), "--workers=1", "--rounds=2", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "round 2/2" in result.stderr
    for words in ("Mean return", "Worst client", "fedrac report runs/cars"):
        assert words in result.stdout
    line = (tmp_path / "runs/cars/metrics.jsonl").read_text().splitlines()[-1]
    fixed = (
        "round env_steps clients train_return kl seconds bytes_up bytes_down eval_return eval_worst"
    )
    assert json.loads(line, parse_constant=pytest.fail).keys() >= set(fixed.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train mountain-car", "Did you mean 'mountain-cars'"),
        ("train mountain-cars --rounds 0", "federation.rounds"),
        ("train mountain-cars --workers 0", "workers"),
        ("train missing.toml", "missing.toml"),
        ("resume nowhere", "holds no run"),
        ("export nowhere --onnx policy.onnx", "no policy"),
    ],
)
def test_bad_input_exits_with_2_and_no_traceback(arguments, message, tmp_path):
    result = cli(*arguments.split(), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.rglob("*.*"))


def test_evaluate_repeats_the_runs_own_score_and_keeps_its_output_clean(tmp_path):
    run = train_here(
        small_on("probes:Faulty", {"population.vary.fault.values": ["prints"]}), tmp_path
    )
    result = cli("evaluate", tmp_path, "--json", "--workers=1")
    assert "chatter" in result.stderr
    scores = json.loads(result.stdout)
    assert (scores["mean_return"], scores["worst_return"]) == (run.mean_return, run.worst_return)
    assert (
        scores["clients"][3].items() > {"id": 3, "params": {"fault": "prints"}, "return": 5}.items()
    )


def test_evaluate_meets_new_clients(cars):
    settings = {"population.vary.shift.uniform": [5, 6], "population.clients": 2}
    result = fedrac.evaluate(cars.folder, settings=settings, sample=True, workers=1)
    assert [5 <= client["params"]["shift"] <= 6 for client in result["clients"]] == [True] * 2
    assert result["mean_return"] < cars.worst_return


@pytest.mark.filterwarnings("ignore:os.fork")  # imageio starts ffmpeg to read the file
@pytest.mark.parametrize(
    ("preset", "name"), [("mountain-cars", "drive.gif"), ("hoppers", "hop.mp4")]
)
def test_a_video_needs_no_display(preset, name, tmp_path, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    run = train_here(small({"evaluation.max_steps": 6, "federation.rounds": 1}, preset), tmp_path)
    fedrac.evaluate(run.folder, video=tmp_path / name, workers=1)
    frames = imageio.mimread(tmp_path / name)
    assert len(frames) == 6
    assert frames[0].std() > 10


@pytest.mark.parametrize(("fault", "code", "words"), [("none", 0, "Time"), ("raises", 2, "boiler")])
def test_check_tries_the_environment_and_keeps_nothing(fault, code, words, tmp_path):
    settings = {"population.env": "probes:Faulty", "import_path": TESTS}
    settings |= {"population.vary.fault.values": ["none", "none", "none", fault]}
    (tmp_path / "run.toml").touch()
    result = cli("check", "run.toml", *flags(SMALL | settings), "--workers=1", cwd=tmp_path)
    assert result.returncode == code
    assert words in result.stdout + result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["run.toml"]
