"""Generates the API reference from the source: `python -m tests.reference`."""

import ast
import importlib
import inspect
import re
import textwrap
from annotationlib import Format, call_evaluate_function, get_annotations
from enum import Enum
from pathlib import Path
from typing import TypeAliasType, get_overloads, is_protocol, is_typeddict

ROOT = Path(__file__).parents[1]
OUTPUT_PATH = ROOT / "docs" / "reference.md"
SUBMODULES = "operators advisors client tools stores runs testing notebook web gui providers"
MODULES = "reactive_chat", *(f"reactive_chat.{name}" for name in SUBMODULES.split())
HEADER = """# API reference

This page lists every public name with its types. `python -m tests.reference` generates it from the source,
and `help()` shows the complete docstrings.

A class lists only the members that it adds to its public base classes. A `Flux` also has every method of an
RxPY `Observable`. Messages, responses, options and usage also have `to_json()`, `to_dict()`, and the class
methods `from_json(text)` and `from_dict(data)`.
"""
LITERAL_TYPES = str, int, float, bool, tuple, type(None)
SECTION_HEADING = r"\n\s*(Args|Attributes|Returns|Yields|Raises|Examples?):"
INTERNAL_BASES = {"Backend", "RequestModel", "RequestPerformer", "Value"}
LINE_LENGTH = 110


def get_parameters(function):
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters.values()
    return [item for item in parameters if item.name not in ("self", "cls") and not item.name.startswith("_")]


def get_summary(value):
    """Return the docstring's first paragraph on one line."""
    docstring = (inspect.getdoc(value) if inspect.isfunction(value) else value.__doc__) or ""
    return " ".join(re.split(rf"\n\s*\n|{SECTION_HEADING}", docstring.strip())[0].split())


def is_record(cls):
    return hasattr(cls, "__struct_fields__") or hasattr(cls, "_fields")


def has_public_constructor(cls):
    return not (issubclass(cls, Enum) or is_protocol(cls)) and (
        is_record(cls) or inspect.isfunction(cls.__init__)
    )


def get_members(cls, documented):
    """Return the public properties and methods of `cls`, except those that the `documented` classes have."""
    inherited = {base for other in cls.__mro__[1:] if other in documented for base in other.__mro__}
    members = {
        name: getattr(member, "__func__", member)
        for base in reversed(cls.__mro__)
        if base not in inherited
        and base.__module__.startswith("reactive_chat")
        and base.__name__ not in INTERNAL_BASES
        for name, member in vars(base).items()
        if not name.startswith("_") and not any(hasattr(other, name) for other in inherited - {object})
    }
    return {
        name: member
        for name, member in members.items()
        if isinstance(member, property)
        or (inspect.isfunction(member) and member.__module__.startswith("reactive_chat"))
    }


def get_field_types(value):
    bases = reversed(getattr(value, "__mro__", ()))
    return {
        name: text for base in bases for name, text in get_annotations(base, format=Format.STRING).items()
    }


class SourceText(str):
    """Appears in a signature without quotes."""

    __repr__ = str.__str__


def format_signature(name, value):
    """Return `name(parameters) -> result`, with a line for each parameter if one line is too long."""
    fields, parameters = get_field_types(value), []
    for parameter in get_parameters(value):
        annotation, default = parameter.annotation, parameter.default
        if type(annotation) is not str:
            annotation = fields.get(parameter.name)
        if default is not parameter.empty and type(default) not in LITERAL_TYPES:
            default = SourceText("...")
        parameters.append(parameter.replace(annotation=annotation or parameter.empty, default=default))
    result = None if inspect.isclass(value) else get_annotations(value, format=Format.STRING).get("return")
    signature = inspect.Signature(parameters, return_annotation=result or inspect.Signature.empty)
    prefix = f"async {name}" if inspect.iscoroutinefunction(value) else name
    return prefix + signature.format(max_width=LINE_LENGTH - len(prefix), quote_annotation_strings=False)


def format_function(name, function):
    forms = get_overloads(function) or [function]
    if len(forms) > 4:  # `pipe` has one overload for each argument count.
        forms = [*forms[:3], forms[-1]]
    return "\n".join(format_signature(name, form) for form in forms)


def format_parameter_list(value):
    """Return the docstring's `Args` and `Attributes` as list items."""
    docstrings = [value.__doc__, value.__init__.__doc__ if inspect.isclass(value) else None]
    parts = re.split(SECTION_HEADING, "\n".join(filter(None, docstrings)))
    text = "\n".join(
        textwrap.dedent(body.strip("\n").partition("\n\n")[0])
        for heading, body in zip(parts[1::2], parts[2::2], strict=True)
        if heading in ("Args", "Attributes")
    )
    entries = re.findall(r"^([\w*, ]+): (.*(?:\n +.*)*)", text, re.MULTILINE)
    # A signature already shows the types of its parameters.
    types = (
        {} if is_record(value) else {name: f" (`{text}`)" for name, text in get_field_types(value).items()}
    )
    return "\n".join(f"- `{name}`{types.get(name, '')}: {' '.join(text.split())}" for name, text in entries)


def format_member(cls, name, member):
    if isinstance(member, property):
        declaration = f"{name}: {get_annotations(member.fget, format=Format.STRING)['return']}"
    else:
        is_static = isinstance(inspect.getattr_static(cls, name), (staticmethod, classmethod))
        declaration = format_function(f"{cls.__name__}.{name}" if is_static else name, member)
    comment = textwrap.wrap(get_summary(member), LINE_LENGTH, initial_indent="# ", subsequent_indent="# ")
    return "\n".join([*comment, declaration])


def format_block(text):
    return text and f"```text\n{text}\n```"


def format_class(name, cls, documented):
    ancestors = [base for base in cls.__mro__[1:] if base in documented]
    bases = [base for base in ancestors if not any(base in other.__mro__[1:] for other in ancestors)]
    if issubclass(cls, Exception):
        bases = [base for base in cls.__bases__ if base not in ancestors or base in bases]
    defines_constructor = has_public_constructor(cls) and not (
        issubclass(cls, Exception) and "__init__" not in vars(cls)
    )
    if issubclass(cls, Enum):
        members = [f"{member.name} = {member.value!r}" for member in cls]
    elif is_typeddict(cls):
        members = [f"{field}: {text}" for field, text in get_field_types(cls).items()]
    else:
        members = [format_member(cls, *item) for item in get_members(cls, documented).items()]
    return [
        format_block(format_signature(name, cls)) if defines_constructor else "",
        get_summary(cls) + (f" Extends {', '.join(f'`{b.__name__}`' for b in bases)}." if bases else ""),
        format_parameter_list(cls),
        format_block("\n".join(members)),
    ]


def format_alias(name, alias):
    return f"type {name} = {call_evaluate_function(alias.evaluate_value, Format.STRING)}"


def format_entry(name, value, documented):
    if inspect.isclass(value):
        parts = format_class(name, value, documented)
    elif inspect.isfunction(value):
        parts = [format_block(format_function(name, value)), get_summary(value), format_parameter_list(value)]
    elif isinstance(value, TypeAliasType):
        parts = [format_block(format_alias(name, value))]
    else:
        parts = [format_block(f"type {name} = {re.sub(r'\b(\w+\.)+', '', repr(value))}")]
    return "\n\n".join(filter(None, [f"### `{name}`", *parts]))


def collect_exports():
    """Return `{module name: {name: value}}`. A re-exported value is listed under its first module only."""
    exports, visited = {}, set()
    for module in map(importlib.import_module, MODULES):
        exports[module.__name__] = {}
        for name in sorted(
            module.__all__, key=lambda name: (name.endswith("Error"), name[0].isupper(), name)
        ):
            value = getattr(module, name)
            if not inspect.ismodule(value) and (name, id(value)) not in visited:
                visited.add((name, id(value)))
                exports[module.__name__][name] = value
    return exports


def collect_classes(exports):
    return {value for names in exports.values() for value in names.values() if inspect.isclass(value)}


def collect_aliases(text):
    """Return the definitions of the unexported type aliases that `text` uses, directly or not."""
    sources = [path.read_text() for path in (ROOT / "reactive_chat").rglob("*.py")]
    classes = set(re.findall(r"(?m)^class (\w+)", "".join(sources)))  # An alias may have a class's name.
    definitions = sorted(
        (node.name.id, ast.unparse(node))
        for source in sources
        if "\ntype " in source
        for node in ast.parse(source).body
        if isinstance(node, ast.TypeAlias)
        and f"type {node.name.id} =" not in text
        and node.name.id not in classes
    )
    code = re.sub(r"(?m)^#.*", "", "".join(re.findall(r"```text\n(.*?)```", text, re.DOTALL)))
    used = []
    while new := [line for name, line in definitions if line not in used and re.search(rf"\b{name}\b", code)]:
        used += new
        code = "\n".join(new)
    return sorted(set(used))


def render_page():
    exports = collect_exports()
    documented = collect_classes(exports)
    links = "\n".join(f"- [`{name}`](#{name.replace('.', '')})" for name in exports)
    sections = [HEADER + "\n" + links]
    for module_name, names in exports.items():
        sections += [f"## `{module_name}`", *(format_entry(*item, documented) for item in names.items())]
    text = "\n\n".join(sections)
    aliases = format_block("\n".join(collect_aliases(text)))
    return f"{text}\n\n## Type aliases\n\nThe signatures use these unexported aliases.\n\n{aliases}\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_page())
