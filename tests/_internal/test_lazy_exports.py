"""Exports that are imported on first use. Each test needs an interpreter that has not used them yet."""

import ast
import os
import pickle
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import pytest

import reactive_chat

ROOT = Path(reactive_chat.__file__).parent
PACKAGE_NAMES = [
    ".".join(path.parent.relative_to(ROOT.parent).parts)
    for path in sorted(ROOT.rglob("__init__.py"))
    if "__all__" in path.read_text()
]


def run_script(script, stdin=b"", imports="sys, reactive_chat"):
    command = [sys.executable, "-c", f"import {imports}\n{script}"]
    result = subprocess.run(command, input=stdin, capture_output=True)
    assert (result.returncode, result.stderr.decode()) == (0, "")
    return result.stdout.decode().split()


def find_imports(statements, package_name):
    """Yield each name that `statements` import from a module below `package_name`, with that module."""
    for statement in statements:
        if isinstance(statement, ast.ImportFrom) and f"{statement.module}.".startswith(f"{package_name}."):
            yield from ((statement.module, alias.name) for alias in statement.names)


@pytest.fixture(scope="module")
def statements_by_module():
    paths = {
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in ROOT.rglob("*.py")
    }
    return {name: ast.parse(path.read_bytes()).body for name, path in paths.items()}


@pytest.mark.slow
def test_eager_imports_have_no_cycle(statements_by_module):
    """Threads that enter a cycle at different modules deadlock, or get a partly initialized module."""
    sorter = TopologicalSorter()
    for name, statements in statements_by_module.items():
        sorter.add(name, name.rpartition(".")[0])
        for module, attribute in find_imports(statements, "reactive_chat"):
            submodule = f"{module}.{attribute}"
            if (name, module) != ("reactive_chat", "reactive_chat._internal.lazy_exports"):
                sorter.add(name, submodule if submodule in statements_by_module else module)
    assert list(sorter.static_order())


@pytest.mark.slow
@pytest.mark.parametrize("package_name", PACKAGE_NAMES)
def test_type_checkers_and_programs_see_the_same_exports(package_name, statements_by_module):
    package = import_module(package_name)
    [block] = [statement for statement in statements_by_module[package_name] if isinstance(statement, ast.If)]
    declared_names = set()
    for module, name in find_imports(block.body + statements_by_module[package_name], "reactive_chat"):
        source = import_module(module)
        for exported_name in source.__all__ if name == "*" else [name]:
            assert getattr(package, exported_name) is getattr(source, exported_name)
            declared_names.add(exported_name)
    assert declared_names >= set(package.__all__)


def test_dir_lists_exports_before_their_first_use():
    script = f"""
from importlib import import_module
for package in map(import_module, {PACKAGE_NAMES}):
    print(*set(package.__all__) - set(dir(package)))
"""
    assert run_script(script) == []


def test_lazy_subpackage_is_an_attribute():
    assert run_script("print(reactive_chat.batches.batch is reactive_chat.batch)") == ["True"]


def test_domain_module_is_an_attribute():
    assert run_script("print(reactive_chat.domain.errors.ChatError is reactive_chat.ChatError)") == ["True"]


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="module 'reactive_chat' has no attribute 'missing'"):
        _ = reactive_chat.missing


def test_lazy_export_unpickles_before_its_first_use():
    script = "import pickle; print(pickle.load(sys.stdin.buffer) is reactive_chat.advisors.Spend)"
    assert run_script(script, pickle.dumps(reactive_chat.advisors.Spend)) == ["True"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_threads_can_import_and_use_every_package_concurrently(seed):
    script = f"""
from importlib import import_module
from threading import Barrier, Thread
generator, package_names = random.Random({seed}), {PACKAGE_NAMES} * 2
generator.shuffle(package_names)
barrier = Barrier(len(package_names))
def use_exports(package_name):
    barrier.wait()
    package = import_module(package_name)
    for name in generator.sample(package.__all__, len(package.__all__)):
        getattr(package, name)
    sys.stdout.write(package_name + " ")
sys.setswitchinterval(1e-5)
threads = [Thread(target=use_exports, args=[package_name]) for package_name in package_names]
for action in Thread.start, Thread.join:
    for thread in threads:
        action(thread)
"""
    assert sorted(run_script(script, imports="random, sys")) == sorted(PACKAGE_NAMES * 2)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
@pytest.mark.parametrize(
    ("export", "module"),
    [("Flux", "flux.sink"), ("stores.SQLiteStore", "stores.sqlite_file")],  # The second has a `before` hook.
)
def test_forked_child_can_use_an_export_that_another_thread_was_importing(export, module):
    script = f"""
import os, signal, threading, time, warnings
warnings.simplefilter("ignore", DeprecationWarning)
is_importing = threading.Event()
def delay_import(event, arguments):
    if event == "import" and arguments[0] == "reactive_chat.{module}":
        is_importing.set()
        time.sleep(0.2)
sys.addaudithook(delay_import)
threading.Thread(target=lambda: reactive_chat.{export}).start()
is_importing.wait()
if os.fork() == 0:
    signal.alarm(60)
    print(reactive_chat.Flux.just(1).run(), flush=True)
    os._exit(0)
os.wait()
"""
    assert run_script(script) == ["1"]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
def test_fork_hook_that_was_registered_before_first_use_can_run_a_stream():
    script = """
import os, signal, warnings
warnings.simplefilter("ignore", DeprecationWarning)
def run_stream():
    signal.alarm(60)
    print(reactive_chat.Flux.just(1).delay(0.001).run(), flush=True)
os.register_at_fork(after_in_child=run_stream)
run_stream()
if os.fork() == 0:
    os._exit(0)
os.wait()
"""
    assert run_script(script) == ["1", "1"]
