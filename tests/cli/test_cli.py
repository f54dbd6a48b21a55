"""The command, as a real process on real pipes and terminals."""

import os
import pty
import re
import select
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from itertools import cycle
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

import pytest

from reactive_chat import ChatResponse
from tests.support.openai_chat import DONE, encode_event, encode_response
from tests.support.server import HANG, TRUNCATE, Reply, build_json_reply, wait_until

COMMAND = [sys.executable, "-W", "error", "-m", "reactive_chat"]
# A new session's first terminal is its controlling one, so a typed Ctrl-C becomes SIGINT.
TERMINAL_WRAPPER = ["sh", "-c", 'exec "$@" <"$0"']
SUMMARY = b"[gpt-test | finish reason: stop | tokens: 5 prompt, 2 completion, 7 total]\n"
ESCAPES = ["a\x1b", "]0;title\x07", "\x9b2J\x08\x7f\x00", "b\rc\r", "\n\td é"]
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@pytest.fixture
def environment(server, tmp_path):
    return os.environ | {
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": "sk-test-key",
        "REACTIVE_CHAT_MODEL": "openai:gpt-test",
        "XDG_DATA_HOME": str(tmp_path / "data"),
        "TERM": "dumb",
        "PYTHONUNBUFFERED": "",
    }


@pytest.fixture
def start(environment):
    with ExitStack() as stack:

        def start(*arguments, command=COMMAND, **options):
            options = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE} | options
            process = stack.enter_context(
                subprocess.Popen([*command, *arguments], env=environment, **options)
            )
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def run(start):
    def run(*arguments, stdin_bytes=b"", **options):
        process = start(*arguments, stdin=PIPE, **options)
        out, err = process.communicate(stdin_bytes, timeout=100)
        return process.returncode, out, err

    return run


class Terminal:
    def __init__(self, start, *arguments, **options):
        self.screen, self._search_offset = b"", 0
        self._master, slave = pty.openpty()
        command = [*TERMINAL_WRAPPER, os.ttyname(slave), *COMMAND]
        options = {"stdout": slave, "stderr": slave} | options
        self.process = start(*arguments, command=command, start_new_session=True, **options)
        os.close(slave)

    def _read(self):
        assert select.select([self._master], [], [], 30)[0], self.screen
        self.screen += os.read(self._master, 65536)

    def expect(self, text):
        while (index := self.screen.find(text.encode(), self._search_offset)) < 0:
            self._read()
        self._search_offset = index + len(text)

    def enter(self, keys):
        self.expect("> ")
        self.press(keys)

    def press(self, keys):
        os.write(self._master, keys.encode())

    def finish(self):
        with suppress(OSError):
            while True:
                self._read()
        code = self.process.wait(30)
        os.close(self._master)
        return code, self.screen.decode().replace("\r\n", "\n")


def get_sent_messages(server):
    return [(message["role"], message["content"]) for message in server.requests[-1].json["messages"]]


def assert_fails(result, *fragments, code=1):
    assert result[:2] == (code, b"")
    (line,) = result[2].decode().splitlines()
    assert line.startswith("reactive-chat: ")
    assert all(fragment in line for fragment in fragments), line


def test_streams_the_answer_and_reports_on_stderr(server, start):
    resume, events = threading.Event(), encode_response("Hel", "lo")
    server.reply(Reply(*events[:2], resume, *events[2:]))
    process = start("Say", "--system", "Be brief.", "hi", "--model", "openai:chosen")
    assert os.read(process.stdout.fileno(), 100) == b"Hel"
    resume.set()
    assert (*process.communicate(), process.returncode) == (b"lo", SUMMARY, 0)
    assert get_sent_messages(server) == [("system", "Be brief."), ("user", "Say hi")]
    assert server.requests[0].json["model"] == "chosen"


def test_summary_has_its_own_line_when_stderr_is_merged(server, run):
    server.reply(Reply(*encode_response("Hel", "lo")))
    assert run("Hi", stderr=STDOUT)[1] == b"Hello\n" + SUMMARY


@pytest.mark.parametrize("stdin_bytes", ["é\n  b\n", "\ufeffé\r\n  b\r\n", "é\r  b"])
def test_prompt_and_piped_input_combine(server, run, stdin_bytes):
    server.reply(Reply(*encode_response("ok")))
    assert run("Explain:", stdin_bytes=stdin_bytes.encode())[0] == 0
    assert get_sent_messages(server) == [("user", "Explain:\n\né\n  b")]


@pytest.mark.parametrize(
    ("arguments", "stdin_bytes", "fragment"),
    [
        ([], b"", "empty"),
        ([" "], b"\xef\xbb\xbf \r\n", "empty"),
        (["Hi"], "café".encode("cp1252"), "UTF-8"),
        ([], "Hi".encode("utf-16"), "UTF-8"),
        ([], "Hi".encode("utf-16-le"), "UTF-8"),
        ([b"caf\xe9"], b"", "PROMPT is not"),
        (["--model", "opnai:x", "Hi"], b"", "'openai'"),
    ],
)
def test_invalid_input_reports_one_line_and_sends_no_request(server, run, arguments, stdin_bytes, fragment):
    assert_fails(run(*arguments, stdin_bytes=stdin_bytes), fragment)
    assert not server.requests


def test_oversized_input_is_rejected(run):
    assert_fails(run(stdin_bytes=b"y" * 32_000_001), "limit")


def test_unknown_option_is_a_usage_error(run):
    assert_fails(run("--colour"), "--colour", "--help", code=2)


def test_a_missing_key_names_its_variable(run, environment):
    del environment["OPENAI_API_KEY"]
    assert_fails(run("Hi"), "OPENAI_API_KEY")


def test_truncated_response_fails(server, run):
    server.reply(Reply(encode_event("Half"), 0.1, TRUNCATE))
    code, out, err = run("Hi")
    assert out == b"Half"
    assert_fails((code, b"", err))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_full_disk_reports_one_line(server, run):
    server.reply(Reply(*encode_response("Hi")))
    with open("/dev/full", "wb") as full:
        code, _, err = run("Hi", stdout=full)
    assert_fails((code, b"", err), "No space")


def test_a_refusal_is_shown(server, run):
    server.reply(Reply(encode_event({"refusal": "I can"}), encode_event({"refusal": "not."}, "stop"), DONE))
    assert run("Hi") == (0, b"", b"The model refused: I cannot.\n[gpt-test | finish reason: stop]\n")


def test_json_output_is_complete_and_has_no_control_characters(server, start):
    server.reply(Reply(*encode_response(*ESCAPES)))
    code, screen = Terminal(start, "--json", "Hi").finish()
    line, _summary = screen.splitlines()
    response = ChatResponse.from_json(line)
    assert (code, response.text, response.metadata.usage.total_tokens) == (0, "".join(ESCAPES), 10)
    assert not CONTROL.search(screen)


def test_a_pipe_gets_the_exact_text(server, run, environment):
    environment["PYTHONIOENCODING"] = "ascii"
    server.reply(Reply(*encode_response(*ESCAPES)))
    assert run("Hi")[:2] == (0, "".join(ESCAPES).encode())


@pytest.mark.parametrize(("encoding", "accent"), [("utf-8", "é"), ("ascii", r"\xe9")])
def test_a_terminal_gets_no_control_characters(server, start, environment, encoding, accent):
    environment["PYTHONIOENCODING"] = encoding
    server.reply(Reply(*map(encode_event, ESCAPES), encode_event(finish="stop", model="m\x1b[2J\x9b"), DONE))
    code, screen = Terminal(start, "Hi").finish()
    assert code == 0
    assert screen.startswith(r"a\x1b]0;title\x07\x9b2J\x08\x7f\x00bc" + f"\n\td {accent}\n[")
    assert not CONTROL.search(screen)


def test_error_is_one_line_without_control_characters(server, start):
    server.reply(build_json_reply({"error": {"message": "bad\x1b[2J\r\nnews\x9b"}}, status=400))
    code, screen = Terminal(start, "Hi").finish()
    assert (code, screen.count("\n")) == (1, 1)
    assert "news" in screen
    assert not CONTROL.search(screen)


def test_closed_pipe_cancels_the_request_without_an_error(server, start):
    server.reply(Reply(cycle([encode_event("word "), 0.005])))
    process = start("Hi")
    process.stdout.read(5)
    process.stdout.close()
    assert (process.wait(10), process.stderr.read()) == (141, b"")
    assert server.requests[0].client_disconnected.wait(5)


@pytest.mark.parametrize("reply", [Reply(HANG, status=None), Reply(encode_event("Hi"), HANG)])
def test_ctrl_c_cancels_the_request_without_a_traceback(server, start, reply):
    server.reply(reply)
    terminal = Terminal(start, "Question")
    wait_until(lambda: server.requests, 30)
    terminal.press("\x03")
    code, screen = terminal.finish()
    assert code == 128 + signal.SIGINT
    assert "finish reason: cancelled" in screen
    assert "Traceback" not in screen
    assert server.requests[0].client_disconnected.wait(5)


def test_conversation_continues_after_ctrl_c_and_errors(server, start):
    server.reply(
        Reply(*encode_response("First")),
        Reply(encode_event("Half"), HANG),
        build_json_reply({"error": {"message": "Not that"}}, status=400),
        Reply(*encode_response("Last")),
    )
    terminal = Terminal(start, "--system", "Be brief.")
    for keys in ("one\n", "\n", "two\n"):
        terminal.enter(keys)
    terminal.expect("Half")
    terminal.press("\x03")
    assert server.requests[1].client_disconnected.wait(5)
    for keys in ("three\n", "four\n", "\x04"):
        terminal.enter(keys)
    code, screen = terminal.finish()
    assert code == 0
    assert "Not that" in screen
    assert "Traceback" not in screen
    assert [text for _, text in get_sent_messages(server)] == [
        "Be brief.",
        "one",
        "First",
        "two",
        "Half",
        "four",
    ]


@pytest.mark.slow
def test_named_conversation_is_saved_and_resumed(server, start, run, tmp_path):
    server.reply(
        Reply(*encode_response("Plain")),
        Reply(*encode_response("First")),
        Reply(encode_event("Half"), HANG),
        Reply(*encode_response("Last")),
    )
    assert run("unsaved")[0] == 0
    assert not (tmp_path / "data").exists()
    assert run("--conversation", "my trip", "one")[0] == 0
    stopped = start("--conversation", "my trip", "two")
    assert os.read(stopped.stdout.fileno(), 100) == b"Half"
    stopped.send_signal(signal.SIGINT)
    assert stopped.wait(30) == 130
    assert run("--conversation", "my trip", "three")[1] == b"Last"
    assert [text for _, text in get_sent_messages(server)] == ["one", "First", "two", "Half", "three"]

    file = tmp_path / "data/reactive-chat/conversations.db"
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    assert run("--list") == (0, b"my trip\n", b"")
    assert run("--forget", "my trip") == (0, b"", b"")
    assert b"Half" not in file.read_bytes()
    assert_fails(run("--forget", "my trip"), "Conversation 'my trip' not found")


def test_invalid_name_or_corrupt_database_sends_no_request(server, run, tmp_path):
    assert_fails(run("--conversation", "", "Hi"), "NAME", code=2)
    (directory := tmp_path / "data/reactive-chat").mkdir(parents=True)
    (directory / "conversations.db").write_text("These are my notes. " * 20)
    assert_fails(run("--conversation", "a", "Hi"), "conversations.db", "not a database")
    assert not server.requests


def test_redirected_stdout_contains_only_responses(server, start):
    server.reply(Reply(*encode_response("First")), Reply(*encode_response("Second")))
    terminal = Terminal(start, stdout=PIPE)
    for keys in ("one\n", "two\n", "\x04"):
        terminal.enter(keys)
    assert terminal.finish()[0] == 0
    assert terminal.process.stdout.read() == b"First\nSecond\n"


def test_documented_examples_run(server, run, environment):
    server.reply(Reply(*encode_response("Hel", "lo")))
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
    manual = (Path(__file__).parents[2] / "docs/command.md").read_text()
    (examples,) = re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)
    assert run(examples, command=["sh", "-ec"])[::2] == (0, SUMMARY * 3)


def test_missing_local_extra_suggests_install_or_model_option(run, environment):
    del environment["REACTIVE_CHAT_MODEL"]
    without_extra = "import runpy, sys; sys.modules.update(mistralrs=None); "
    command = [sys.executable, "-c", without_extra + "runpy.run_module('reactive_chat', run_name='__main__')"]
    assert_fails(run("Hi", command=command), 'pip install ".[local]"', "--model")


def test_default_model_is_reported_on_stderr(start, environment):
    del environment["REACTIVE_CHAT_MODEL"]
    environment["HF_HUB_OFFLINE"] = "1"
    assert start("Hi").stderr.readline().startswith(b"Using local:HuggingFaceTB/SmolLM2-360M-Instruct")


def test_a_real_local_model_answers(run, environment):
    environment["REACTIVE_CHAT_MODEL"] = "local:HuggingFaceTB/SmolLM2-135M-Instruct"
    code, out, err = run("What is the capital of France?", command=[sys.executable, "-m", "reactive_chat"])
    assert code == 0, err
    assert b"Paris" in out
    assert re.search(rb"finish reason: \w+ \| tokens: \d+ prompt, \d+ completion", err)
