"""Checkpoints of format version 1, which the released code wrote, are migrated as their rows resume."""

import json
import shutil
from pathlib import Path

import pytest

from reactive_chat import InvalidDataError
from tests.contract.released import generate as released


@pytest.fixture
def copy_checkpoint(tmp_path):
    return lambda name: Path(shutil.copy(released.DIRECTORY / f"checkpoints/{name}.jsonl", tmp_path))


def list_balances(users, path, *prompt):
    rows, executions = released.run_balance_batch(users, path, *prompt)
    return [row.value or type(row.error) for row in rows], executions


@pytest.mark.parametrize(("model_name", "row_name"), released.CHECKPOINTS)
def test_migrated_file_has_only_version_2_lines_and_resumes_again(model_name, row_name, copy_checkpoint):
    path = copy_checkpoint(f"{model_name}-{row_name}")
    first, _ = released.run_batch(model_name, row_name, path)
    header, *lines = [json.loads(line) for line in path.read_text().splitlines() if line.strip()]
    assert header["version"] == 2 and {type(line["row"]) for line in lines} == {str}
    content = path.read_bytes()
    assert released.run_batch(model_name, row_name, path) == (first, [])
    assert path.read_bytes() == content


def test_migrated_rows_are_keyed_by_content(copy_checkpoint):
    path = copy_checkpoint("equal_prompts")
    assert list_balances(["ann", "bob"], path) == (["100", "7"], [])
    assert list_balances(["eve", "bob", "ann"], path) == (["0", "7", "100"], ["eve"])


@pytest.mark.parametrize(
    ("users", "expected"),
    [
        (["bob"], ([InvalidDataError], [])),
        (["bob", "ann", "eve"], ([InvalidDataError, InvalidDataError, "0"], ["eve"])),
    ],
)
def test_tool_results_that_may_be_another_users_are_refused_and_kept(copy_checkpoint, users, expected):
    path = copy_checkpoint("equal_prompts")
    assert list_balances(users, path) == expected
    assert list_balances(["ann", "bob"], path) == (["100", "7"], [])


def test_interrupted_batch_with_distinct_prompts_resumes(copy_checkpoint):
    path = copy_checkpoint("distinct_prompts")
    assert list_balances(["ann", "bob", "eve"], path, "Balance of {}?") == (["100", "7", "0"], ["eve"])


def test_rows_that_have_not_run_yet_are_migrated_later(copy_checkpoint):
    path = copy_checkpoint("distinct_prompts")
    assert list_balances(["ann"], path, "Balance of {}?") == (["100"], [])
    assert list_balances(["ann", "bob"], path, "Balance of {}?") == (["100", "7"], [])


def test_migration_removes_an_unmasked_secret(copy_checkpoint):
    path = copy_checkpoint("unmasked_chain")
    assert released.SECRET in path.read_text()
    for _ in range(2):
        (row,) = released.run_chain_batch(path)
        assert (row.value.text, row.resumed) == ("Key [REDACTED] is refunded.", True)
        assert released.SECRET not in path.read_text()
