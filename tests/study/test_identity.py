import gymnasium
import pytest

from fedrac.store.folder import RunFolder

ONE_SEED = {"study.seeds": 1}


@pytest.fixture
def folder_of(plan):
    def only_folder(text, name="study.toml"):
        _, [job] = plan(text, ONE_SEED, name)
        return job.path

    return only_folder


def test_labels_and_spelling_do_not_name_a_folder(folder_of):
    spellings = [
        "ppo.gamma = 0.5",
        "study.grid.ppo.gamma = [0.5]",
        '[[study.arms]]\nname = "mine"\nppo = { gamma = 0.5, critic_learning_rate = 0.01 }',
    ]
    assert len({folder_of(text, f"{n}.toml") for n, text in enumerate(spellings)}) == 1


def test_every_change_of_setting_gets_its_own_folder(folder_of):
    changes = [
        "",
        "seed = 1",
        "ppo.gamma = 0.5",
        "federation.rounds = 7",
        "population.seed = 1",
        "population.vary.shift = { uniform = [0.0, 1.0] }",
        "evaluation.sample = true",
    ]
    assert len(set(map(folder_of, changes))) == len(changes)


def test_more_seeds_and_arms_keep_the_folders_of_the_first(plan):
    _, few = plan("study.seeds = 2\nstudy.grid.ppo.gamma = [0.9]")
    _, many = plan("study.seeds = 3\nstudy.grid.ppo.gamma = [0.5, 0.9]")
    assert {job.path for job in few} < {job.path for job in many}


@pytest.mark.parametrize(
    ("setting", "file", "contents"),
    [
        ('population.table = "fleet.csv"', "fleet.csv", ["shift\n0.1\n", "shift\n0.2\n"]),
        ('population.env = "own_env:make"', "own_env.py", ["a = 1", "a = 2"]),
        ('population.env = "own_package.env:make"', "own_package/part.py", ["a = 1", "a = 2"]),
        ('federation.strategy = "own_rule:Rule"', "own_rule.py", ["a = 1", "a = 2"]),
        ('population.maps = "maps"', "maps/town.osm", ["<osm/>", "<osm></osm>"]),
        ('start_from = "base"', "base/checkpoint.safetensors", ["one", "other"]),
    ],
)
def test_a_file_counts_by_content_and_not_by_place(folder_of, tmp_path, setting, file, contents):
    def with_file(home, content):
        (path := tmp_path / home / file).parent.mkdir(parents=True)
        path.write_text(content)
        return folder_of(f'[[study.arms]]\nname = "arm"\n{setting}', f"{home}/study.toml")

    first = with_file("here", contents[0])
    assert with_file("moved", contents[0]) == first
    assert with_file("edited", contents[1]) != first


@pytest.mark.parametrize(
    ("stored", "reused"), [("", True), ("max_ratio = 3.0\n", False), ("max_ratio = [", False)]
)
def test_a_new_setting_keeps_a_run_and_a_changed_default_does_not(plan, stored, reused):
    _, [job] = plan("", ONE_SEED)
    job.path.mkdir(parents=True)
    (folder := RunFolder(job.path)).write_config(job.config)
    line = f"max_ratio = {job.config.ppo.max_ratio}\n"
    assert line in folder.config.read_text()
    folder.config.write_text(folder.config.read_text().replace(line, stored))

    _, [again] = plan("", ONE_SEED)
    assert again.path.name == (job.path.name if reused else f"{job.path.name}-2")


@pytest.mark.parametrize(
    "text",
    [
        "from middle import RATE",
        "def make():\n    import constants",
        "import importlib\nRATE = importlib.import_module('constants').RATE",
        "import gymnasium\ngymnasium.register('Mine-v0', entry_point='constants:Env')",
    ],
)
def test_what_the_users_module_imports_counts_too(folder_of, tmp_path, text):
    def after_writing(name, content):
        (tmp_path / name).write_text(content)
        return folder_of('population.env = "own:make"')

    (tmp_path / "middle.py").write_text("import own\nfrom constants import RATE")
    (tmp_path / "constants.py").write_text("RATE = 1")
    first = after_writing("own.py", text)
    assert after_writing("unrelated.py", "RATE = 3") == first
    assert after_writing("constants.py", "RATE = 2") != first


def test_an_id_counts_by_what_the_program_registered(folder_of, monkeypatch):
    def registered(length):
        spec = gymnasium.envs.registration.EnvSpec("Own-v0", "probes:Counter", kwargs={"n": length})
        monkeypatch.setitem(gymnasium.registry, "Own-v0", spec)
        return folder_of('population.env = "Own-v0"')

    assert registered(1) == registered(1) != registered(2)
