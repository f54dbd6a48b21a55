"""Simulates an installation with only some extras, in which importing any other package fails."""

import tomllib
from importlib.metadata import packages_distributions, requires
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def resolve_distributions(specifier):
    """Return the names of the distributions that `pip install <specifier>` installs."""
    visited, pending = set(), [Requirement(specifier)]
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        for extra in {"", *requirement.extras}:
            if (name, extra) not in visited:
                visited.add((name, extra))
                pending += _get_dependencies(name, extra)
    return {name for name, _ in visited}


def _get_dependencies(name, extra):
    if name == PROJECT["name"]:
        return map(Requirement, PROJECT["optional-dependencies"][extra] if extra else PROJECT["dependencies"])
    dependencies = map(Requirement, requires(name) or ())
    return [
        dependency
        for dependency in dependencies
        if not dependency.marker or dependency.marker.evaluate({"extra": extra})
    ]


def build_import_restriction(*specifiers):
    """Return a line of code that blocks the import of every package that `specifiers` do not install."""
    installed = set().union(*map(resolve_distributions, specifiers))
    missing_modules = [
        module
        for module, distributions in packages_distributions().items()
        if module.isidentifier() and installed.isdisjoint(map(canonicalize_name, distributions))
    ]
    blocked_modules = f"set({missing_modules}) - sys.stdlib_module_names - sys.modules.keys()"
    return f"import sys; sys.modules.update(dict.fromkeys({blocked_modules}))\n"
