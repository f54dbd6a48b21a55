"""A dependency whose private API is used is limited to the minor release that the tests ran against."""

import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("name", ["aiohttp", "httpx", "reactivex"])
def test_upper_bound_excludes_the_next_minor_release(name):
    (specifier,) = (item.specifier for item in map(Requirement, PROJECT["dependencies"]) if item.name == name)
    installed = Version(version(name))
    assert installed in specifier and f"{installed.major}.{installed.minor + 1}" not in specifier
