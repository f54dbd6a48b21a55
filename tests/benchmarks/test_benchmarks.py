"""Tests of the benchmark harness. None of them asserts a speed."""

import asyncio
import re
import subprocess
import sys

import pytest

from tests.benchmarks import protocols
from tests.benchmarks.clients import ASYNC, BLOCKING, Client
from tests.benchmarks.features.tasks import TASKS, prepare_conversations
from tests.benchmarks.loads import Load
from tests.benchmarks.runner import ROOT, TIMED_OUT, Row, Runner, Sample, SampleError
from tests.benchmarks.table import format_table


def parse_table(markdown):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in markdown.splitlines()[2:]]


@pytest.mark.parametrize(
    ("arguments", "row_count"),
    [
        ("--load burst --protocol openai --client ours-*", 8),
        ("--load burst history --protocol openai --client hand-written", 2),
        ("--load memory --protocol openai --client ours-acall", 1),
        ("--load paced-100 startup --protocol openai --client ours-for ours-async-for --tls", 4),
        ("--load history tool-history --client ours-call", len(protocols.list_names()) + 1),
    ],
)
def test_the_command_prints_a_result_for_each_row(arguments, row_count):
    command = [sys.executable, "-m", "tests.benchmarks", "--quick", "--timeout=300", *arguments.split()]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = parse_table(result.stdout)
    assert len(rows) == row_count
    assert all(re.fullmatch(r"[\d,.]+ (ms|µs/\w+|KiB/stream)", row[4]) for row in rows)


@pytest.mark.parametrize("tasks", [list(TASKS)[:3], pytest.param(list(TASKS)[3:], marks=pytest.mark.slow)])
def test_the_features_command_prints_a_result_for_each_task(tasks):
    options = ["--quick", "--timeout=300", "--client", "ours-async-for", "--task", *tasks]
    command = [sys.executable, "-m", "tests.benchmarks.features", *options]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = parse_table(result.stdout)
    assert [row[1] for row in rows] == tasks
    assert all(re.fullmatch(r"[\d,.]+ µs/run", row[4]) for row in rows)


@pytest.mark.parametrize(
    ("name", "token_count"), [("gen_ai.client.inference.operation.input_tokens", 0), ("other.tokens", 5)]
)
def test_a_client_that_records_no_token_usage_fails_the_sample(name, token_count):
    def prepare_client(tracer_provider, meter_provider):
        async def send_turn(conversation_id, text):
            attributes = {"gen_ai.usage.output_tokens": 5}
            tracer_provider.get_tracer("test").start_span("chat", attributes=attributes).end()
            meter_provider.get_meter("test").create_histogram(name, "{token}").record(token_count)

        return send_turn, lambda: 5

    with pytest.raises(ValueError, match="positive sum"):
        asyncio.run(prepare_conversations(prepare_client)())


@pytest.mark.parametrize(
    ("server_load", "message"),
    [(Load("chunk", chunks=4), "Incorrect text"), (Load("chunk", chunks=5, tools=1), "is missing some")],
)
def test_an_incomplete_response_or_request_fails_the_sample(server_load, message, capsys):
    runner = Runner(timeout=None)
    with runner.run_server("openai", server_load) as origin, pytest.raises(SampleError, match="failed"):
        runner.take_sample("openai", Load("chunk", chunks=5), "ours-for", origin)
    assert message in capsys.readouterr().err


def test_a_slow_client_is_shown_as_timed_out():
    row = Row("openai", "slow", Load("chunk", chunks=2, interval=60), Client("ours-for", BLOCKING, None))
    Runner(timeout=0.5).collect_samples([row], repeat=2)
    assert parse_table(format_table([row]))[0][4] == TIMED_OUT


def test_the_ratio_compares_medians_with_the_fastest_peer_of_the_same_kind():
    def create_row(name, kind, *seconds, error=None):
        samples = [Sample(cpu, 1) for cpu in seconds]
        return Row("openai", "burst", Load("chunk"), Client(name, kind, None), samples, error)

    rows = [
        create_row("ours-async-for", ASYNC, 1, 2, 90),
        create_row("slow", ASYNC, 20),
        create_row("fast", ASYNC, 6),
        create_row("stuck", ASYNC, error=TIMED_OUT),
        create_row("threaded", BLOCKING, 1),
        create_row("hand-written", ASYNC, 1),
    ]
    assert [line[-1] for line in parse_table(format_table(rows))] == ["3.00x fast", "", "", "", "", ""]


def test_the_delay_benchmark_prints_a_result_for_each_client():
    command = [sys.executable, "-m", "tests.benchmarks.delay", "--streams", "5", "--chunks", "6"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert [float(row[1]) > 0 for row in parse_table(result.stdout)] == [True] * 4


@pytest.mark.parametrize("arguments", ["command", "relay --quick", "relay --quick --format completions"])
def test_the_command_and_relay_benchmarks_print_a_ratio_for_each_load(arguments):
    name, *options = arguments.split()
    command = [sys.executable, "-m", f"tests.benchmarks.{name}", "--repeat", "1", *options]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert [bool(re.fullmatch(r"[\d.]+x", row[-1])) for row in parse_table(result.stdout)] == [True, True]


def test_the_floors_benchmark_prints_two_results():
    command = [sys.executable, "-m", "tests.benchmarks.floors", "--quick", "--repeat", "1"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert [float(row[1]) > 0 for row in parse_table(result.stdout)] == [True, True]


def test_the_runs_benchmark_prints_latencies_for_each_store():
    command = [sys.executable, "-m", "tests.benchmarks.runs", "--runs", "2", "--deltas", "5"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.findall(r"\| (\w+)(?: \| [\d.]+ / [\d.]+){3}", result.stdout) == ["Redis", "PostgreSQL"]
