import io
import subprocess
import sys
import tomllib
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.tags import sys_tags

from gpudeck_cli.fleet.build import PACKAGES, Build, Wheel
from tests.support.wheel import CHECKOUT, wheel

__all__ = ["wheel"]


@pytest.fixture(scope="module")
def build():
    return Build.running()


def test_every_package_of_the_project_is_sent():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert sorted(Path(package).name for package in packages) == sorted(PACKAGES)


@pytest.mark.slow
def test_the_wheel_made_from_a_checkout_holds_what_a_built_one_does(build, wheel):
    with zipfile.ZipFile(wheel) as built, zipfile.ZipFile(io.BytesIO(build.own.data)) as made:
        assert sorted(made.namelist()) == sorted(built.namelist())
        code = [name for name in built.namelist() if ".dist-info" not in name]
        assert [name for name in code if made.read(name) != built.read(name)] == []
    assert build.own.file_name == wheel.name


def test_libraries_of_libraries_are_sent_but_no_extras_or_tools(build):
    names = {library.name for library in build.libraries}
    assert {"httpx", "httpcore", "pydantic_core", "nvidia_ml_py"} <= names
    assert not {"mcp", "bokeh", "psycopg", "pytest"} & names


def test_the_remote_installer_needs_only_the_bootstrap_wheels(build, tmp_path):
    for sent in build.bootstrap_wheels:
        (tmp_path / sent.file_name).write_bytes(sent.data)
    code = "import sys; sys.path += sys.argv[1:]; import gpudeck_cli.fleet.remote.installer"
    subprocess.run([sys.executable, "-I", "-S", "-c", code, *tmp_path.iterdir()], check=True)


def test_the_name_follows_the_code_and_the_libraries(build, tmp_path):
    def with_file(text):
        (tmp_path / "a.py").write_text(text)
        metadata = {name: path for name, path in build.own.files.items() if "dist-info" in name}
        own = replace(build.own, files=metadata | {"gpudeck/a.py": tmp_path / "a.py"})
        return replace(build, own=own)

    name = with_file("1").name
    assert with_file("1").name == name
    assert with_file("2").name != name
    assert replace(with_file("1"), libraries=build.libraries[1:]).name != name


@pytest.mark.parametrize(
    ("tag", "pythons", "fits"),
    [
        ("py2.py3-none-any", "", True),
        (str(next(tag for tag in sys_tags() if "manylinux" in tag.platform)), ">=3.9", True),
        ("py3-none-any", ">=3.99", False),
        ("cp39-cp39-manylinux2014_s390x", "", False),
        (str(next(tag for tag in sys_tags() if tag.platform.startswith("linux_"))), "", False),
    ],
)
def test_a_library_is_sent_only_where_it_would_run(tag, pythons, fits):
    library = Wheel("a", "1", (tag,), pythons, {"a.py": Path(__file__)})
    assert library.fits(frozenset(map(str, sys_tags())), "3.11.7") == fits
