import pytest

from gpudeck.errors import GpudeckError
from gpudeck.home import Home
from gpudeck_agent.settings import AgentSettings


def read(tmp_path, text, **flags):
    (tmp_path / "config.toml").write_text(f"[agent]\n{text}\n")
    return AgentSettings.read(Home.at(tmp_path), **flags)


def test_a_flag_beats_the_file(tmp_path):
    settings = read(tmp_path, "name = 'a'\ncpus = 2\ntags = ['x']", name="b", cpus=None, tags=[])
    assert (settings.name, settings.cpus, settings.tags) == ("b", 2, ["x"])


def test_values_are_read_as_people_type_them(tmp_path):
    text = "simulate_gpus = '24G, 8'\ntags = 'a, b'\ncache_gb = '500M'\nkeep_outputs_s = '2d'"
    settings = read(tmp_path, text)
    assert (settings.simulate_gpus, settings.tags) == ([24, 8], ["a", "b"])
    assert (settings.cache_gb, settings.keep_outputs_s) == (500 / 1024, 172800)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("cpu = 2", "line 2.*did you mean 'cpus'"),
        ("cpus = 0", "cpus must"),
        ("simulate_gpus = ['0G']", "simulate_gpus"),
        ("cache_gb = 'lots'", "not a size"),
        ("name = '../up'", "letters, digits"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, words):
    with pytest.raises(GpudeckError, match=words):
        read(tmp_path, text)


def test_a_bad_name_in_a_flag_is_named(tmp_path):
    with pytest.raises(GpudeckError, match="letters, digits"):
        read(tmp_path, "", name="my box")
