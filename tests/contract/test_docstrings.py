"""Every function, class and method in the API reference has a docstring that names its parameters."""

import inspect
import re

import pytest

from tests import reference


def collect_callables():
    modules = reference.collect_exports()
    classes = reference.collect_classes(modules)
    for module_name, exports in modules.items():
        for name, value in exports.items():
            if inspect.isfunction(value) or inspect.isclass(value):
                yield pytest.param(value, id=f"{module_name}.{name}")
            if inspect.isclass(value):
                for member_name, member in reference.get_members(value, classes).items():
                    if inspect.isfunction(member):
                        yield pytest.param(member, id=f"{module_name}.{name}.{member_name}")


def get_parameter_names(value):
    if inspect.isclass(value):
        if hasattr(value, "_fields"):
            return list(value._fields)
        # An exception that inherits its constructor is documented by its base class.
        inherits_constructor = issubclass(value, Exception) and "__init__" not in vars(value)
        if inherits_constructor or not reference.has_public_constructor(value):
            return []
    return [parameter.name for parameter in reference.get_parameters(value)]


def get_docstring(value):
    """An overriding method can inherit its docstring. A class can document parameters in `__init__`."""
    if inspect.isfunction(value):
        return inspect.getdoc(value) or ""
    is_generated = (value.__doc__ or "").startswith(f"{value.__name__}(")  # By dataclass or NamedTuple.
    if not value.__doc__ or is_generated:
        return ""
    return f"{value.__doc__}\n{value.__init__.__doc__ if inspect.isfunction(value.__init__) else ''}"


@pytest.mark.parametrize("value", list(collect_callables()))
def test_docstring_names_every_parameter(value):
    docstring = get_docstring(value)
    assert docstring, f"{value.__module__}.{value.__qualname__} has no docstring"
    words = set(re.findall(r"\w+", docstring))
    missing_names = [name for name in get_parameter_names(value) if name not in words]
    assert not missing_names, (
        f"The docstring of {value.__module__}.{value.__qualname__} omits {missing_names}"
    )


@pytest.mark.parametrize("separator", ["\n", "\n\n", "\n    \n"])
@pytest.mark.parametrize("section", ["Args", "Attributes", "Returns", "Raises", "Example"])
def test_the_reference_shows_only_the_summary(separator, section):
    def function():
        pass

    function.__doc__ = f"Return `a | b`\n    as text.{separator}    {section}:\n        a: A value.\n"
    assert reference.get_summary(function) == "Return `a | b` as text."
