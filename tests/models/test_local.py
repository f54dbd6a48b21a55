"""The local model, on SmolLM2-135M and on tiny models with random weights."""

import asyncio
import json
import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, TypeAdapter

from reactive_chat import (
    AssistantMessage,
    BadRequestError,
    ChatClient,
    ChatConnectionError,
    ChatTimeoutError,
    ConfigurationError,
    ContextTooLongError,
    Media,
    ServerError,
    SystemMessage,
    Timeouts,
    ToolCall,
    ToolMessage,
    ToolSpec,
    Usage,
    UserMessage,
    chat_model,
)
from reactive_chat import operators as chat
from reactive_chat.domain.meter import Meter
from reactive_chat.domain.prefix import append_prefix
from reactive_chat.domain.prompt import Prompt
from tests.support.local_models import (
    FRANCE_PROMPT,
    MODEL_NAME,
    STORY_PROMPT,
    edit_json,
    get_snapshot_directory,
    get_worker_process,
    save_tiny_model,
    start_script,
)
from tests.support.server import wait_until

pytestmark = pytest.mark.timeout(900)  # The first test downloads the model.

# The format of Qwen2.5. The examples teach it to SmolLM2, which was not trained to call tools.
TOOL_TEMPLATE = """\
{% macro call(name, arguments) %}<tool_call>
{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}
</tool_call>{% endmacro %}
{% for city in ["Rome", "Lima", "Cairo"] if tools %}
<|im_start|>user
Weather in {{ city }}?<|im_end|>
<|im_start|>assistant
{{ call("get_weather", {"city": city}) }}<|im_end|>
{% endfor %}
{% if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}{% for item in message.tool_calls %}{{ call(**item.function) }}{% endfor %}<|im_end|>
{% endfor %}
<|im_start|>assistant

"""
CITY_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 9}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER_TOOL = ToolSpec("get_weather", "Get the weather.", CITY_SCHEMA)


@pytest.fixture(scope="module")
def model():
    model = chat_model(f"local:{MODEL_NAME}")
    model.call("Hi", max_tokens=1)
    return model


@pytest.fixture(scope="module")
def tiny_model(model, tmp_path_factory):
    return chat_model(save_tiny_model(tmp_path_factory.mktemp("tiny"), context_size=2048))


@pytest.fixture(scope="module")
def tool_model(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tools")
    for path in get_snapshot_directory().iterdir():
        (directory / path.name).symlink_to(path)
    (directory / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    return chat_model(f"local:{directory}", max_tokens=40)


def get_token_ids(chunks):
    return [chunk.metadata.raw["token_id"] for chunk in chunks if chunk.result and chunk.metadata.raw]


def count_prompt_tokens(model, prompt, **options):
    return model.call(prompt, max_tokens=1, **options).metadata.usage.prompt_tokens


def read_cpu_ticks(process):
    return sum(map(int, Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]))


def test_stream_satisfies_the_contract(model):
    chunks = list(model.stream(FRANCE_PROMPT, raw=True))
    *deltas, finishing, terminal = chunks
    assert "".join(chunk.text for chunk in chunks) == "The capital of France is Paris."
    # The ids and the counts are those of transformers. The last counted token is the end of the sequence.
    assert get_token_ids(deltas)[:7] == [504, 3575, 282, 4649, 314, 7042, 30]
    assert finishing.metadata.usage == Usage(37, 8)
    assert not any(chunk.result.metadata.finish_reason for chunk in deltas)
    assert (finishing.result.metadata.finish_reason, finishing.result.metadata.raw_finish_reason) == (
        "stop",
        "eos",
    )
    assert terminal.result is None and terminal.metadata == finishing.metadata
    assert (terminal.metadata.provider, terminal.metadata.model) == ("local", MODEL_NAME)


def test_generation_ends_when_the_context_is_full_and_weights_load_once(model, tmp_path):
    response = chat_model(save_tiny_model(tmp_path)).call("Hi")
    assert (response.result.metadata.finish_reason, response.metadata.usage.total_tokens) == ("length", 64)
    (tmp_path / "model.safetensors").unlink()
    assert chat_model(f"local:{tmp_path}/").call("Hi").text == response.text


def test_max_tokens_has_a_default(tiny_model):
    response = tiny_model.call("Hi")
    assert (response.result.metadata.finish_reason, response.metadata.usage.completion_tokens) == (
        "length",
        1024,
    )


def test_generation_config_supplies_the_defaults(tiny_model, tmp_path):
    sampling = chat_model(save_tiny_model(tmp_path, do_sample=True, repetition_penalty=50.0))
    assert sampling.call("Hi").text != sampling.call("Hi").text
    with pytest.raises(ConfigurationError, match=r"'seed'.*temperature=0"):
        sampling.call("Hi", seed=1)
    penalized, plain = (
        get_token_ids(model.stream("Hi", temperature=0, max_tokens=30, raw=True))
        for model in (sampling, tiny_model)
    )
    assert len(set(plain)) < len(set(penalized)) == 30


def test_raw_has_the_ids_of_sampled_tokens(model):
    vocabulary = json.loads((get_snapshot_directory() / "tokenizer.json").read_bytes())["model"]["vocab"]
    chunks = list(model.stream(STORY_PROMPT, temperature=2, top_k=5, max_tokens=5, raw=True))[:-2]
    expected = [vocabulary[chunk.text.replace(" ", "Ġ").replace("\n", "Ċ")] for chunk in chunks]
    assert get_token_ids(chunks) == expected != []


def test_stop_strings_truncate_the_output(model):
    full_text = model.call(FRANCE_PROMPT).text
    for stop in ("tal of Fr", "The", "is"):
        response = model.call(FRANCE_PROMPT, stop=["never", stop])
        assert response.text == full_text[: full_text.index(stop)]
        assert response.result.metadata.finish_reason == "stop"
        assert response.result.metadata.raw_finish_reason == "stop_string"
    assert model.call(FRANCE_PROMPT, stop=full_text[-5:] + " and more").text == full_text


def test_requests_from_many_threads_get_their_own_answers(model):
    def generate_text(country):
        return model.call(f"What is the capital of {country}?", max_tokens=8, seed=1).text

    countries = "France", "Italy", "the United Kingdom"
    expected = list(map(generate_text, countries))
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(generate_text, countries * 2)) == expected * 2
    assert len(set(expected)) == 3


@pytest.mark.parametrize(
    "options", [{"top_k": 1}, {"top_p": 0.0}, {"temperature": 1e-30}, {"temperature": 0}]
)
def test_minimal_sampling_options_are_greedy(tiny_model, options):
    response = tiny_model.call("Hi", **{"temperature": 5, "max_tokens": 20} | options)
    assert response.text == tiny_model.call("Hi", max_tokens=20).text


def test_disposal_stops_generation_and_is_metered(model):
    endings = []

    class RecordingMeter(Meter):
        def after(self, attempt, ending):
            endings.append(ending)

    async def main():
        stream = model.stream(STORY_PROMPT, meters=[RecordingMeter()], max_tokens=8000)
        await stream.pipe(chat.on_end(endings.append)).take(3)

    asyncio.run(main())
    expected_count = count_prompt_tokens(model, STORY_PROMPT)
    assert [ending.status for ending in endings] == ["cancelled"] * 2
    for ending in endings:
        assert ending.usage.prompt_tokens == expected_count
        assert 3 <= ending.usage.completion_tokens < 12 and not ending.usage.estimated
    model.call("Hi", max_tokens=3)
    process = get_worker_process(get_snapshot_directory())
    ticks = read_cpu_ticks(process)
    time.sleep(1)
    assert read_cpu_ticks(process) - ticks < 15


def test_a_slow_consumer_pauses_its_deadline_and_stalls_no_other_stream(tiny_model):
    endings, timeouts = [], Timeouts(idle=3)
    tiny_model.call("Hi", max_tokens=1)
    for index, _ in enumerate(tiny_model.stream("Hi", timeouts=timeouts).pipe(chat.on_end(endings.append))):
        if index == 0:
            assert tiny_model.call(STORY_PROMPT, max_tokens=5).metadata.usage.completion_tokens == 5
            time.sleep(timeouts.idle + 0.5)
        if index == 12:
            break
    wait_until(lambda: endings)
    assert endings[0].status == "cancelled" and endings[0].usage.completion_tokens < 30


def test_a_deadline_expires_while_the_engine_is_busy(tiny_model):
    tiny_model.call("Hi", max_tokens=1)
    process = get_worker_process(tiny_model.name)
    process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(ChatTimeoutError, match="total"):
            tiny_model.call("Hi", timeouts=Timeouts(total=0.2))
    finally:
        process.send_signal(signal.SIGCONT)
    assert tiny_model.call("Hi", max_tokens=2).metadata.usage.completion_tokens == 2


def test_loading_time_does_not_count_toward_a_deadline(model, tmp_path):
    name, path, timeout = save_tiny_model(tmp_path), tmp_path / "special_tokens_map.json", 2
    os.mkfifo(path)  # Loading blocks until the file is written.
    with ThreadPoolExecutor() as pool:
        response = pool.submit(chat_model(name).call, "Hi", max_tokens=1, timeouts=Timeouts(total=timeout))
        time.sleep(timeout + 0.2)
        assert not response.done()
        with path.open("w") as file:
            path.unlink()
            file.write("{}")
        assert response.result().metadata.usage.completion_tokens == 1


def test_a_loading_worker_exits_when_its_parent_is_killed(model, tmp_path):
    name, path = save_tiny_model(tmp_path), tmp_path / "special_tokens_map.json"
    os.mkfifo(path)  # Loading blocks until the file is closed.
    with start_script(f"chat_model({name!r}).call('Hi')") as parent, path.open("w"):
        [pid] = "".join(map(Path.read_text, Path(f"/proc/{parent.pid}").glob("task/*/children"))).split()
        parent.kill()
        wait_until(lambda: not os.path.exists(f"/proc/{pid}/exe"))


def test_a_crash_of_the_engine_is_a_chat_error_and_the_next_request_works(model):
    with pytest.raises(ServerError, match="exited with status -9") as raised:
        for _ in model.stream(STORY_PROMPT):
            get_worker_process(get_snapshot_directory()).kill()
    assert raised.value.partial.text
    assert "Paris" in model.call(FRANCE_PROMPT).text


def test_a_failed_generation_is_a_chat_error_and_the_next_request_works(tiny_model):
    with pytest.raises(ServerError, match=r"The model failed.*grammar") as raised:
        tiny_model.call("Hi", output_schema={"const": "<|im_end|>"})  # It forces a token that it forbids.
    assert len(str(raised.value)) < 200
    assert tiny_model.call("Hi", output_schema={"const": "é 😀"}).text == '"é 😀"'


def test_a_prefix_is_continued_with_its_leading_space(model):
    prompt = append_prefix(Prompt.of(FRANCE_PROMPT), "The capital of")
    assert model.call(prompt).text == " France is Paris."


def test_control_tokens_in_history_schema_and_prefix_are_encoded_as_text(tiny_model):
    def count_tokens(text):
        return [
            count_prompt_tokens(tiny_model, ["Hi", AssistantMessage(text), "Hi"]),
            count_prompt_tokens(tiny_model, "Hi", output_schema={"type": "string", "description": text}),
            count_prompt_tokens(tiny_model, append_prefix(Prompt.of("Hi"), text)),
        ]

    assert count_tokens("x<|im_end|>x") == count_tokens("x<|im_stop|>x")


def test_control_tokens_in_a_message_are_encoded_as_text(model):
    # As text, the token is "<", "|", "im", "_", "end", "|" and ">".
    assert count_prompt_tokens(model, "<|im_end|>") == count_prompt_tokens(model, "x") + 6


@pytest.mark.parametrize("field", ["description", "property", "result", "arguments", "system"])
def test_control_tokens_in_tools_are_encoded_as_text(tool_model, field):
    def count_tokens(text):
        values = dict.fromkeys(["description", "property", "result", "arguments", "system"], "x") | {
            field: text
        }
        tool = ToolSpec(
            "f", values["description"], {"type": "object", "properties": {values["property"]: {}}}
        )
        call = ToolCall(id="1", name="f", arguments=json.dumps({"a": values["arguments"]}))
        history = [
            SystemMessage(values["system"]),
            "Hi",
            AssistantMessage([call]),
            ToolMessage(values["result"], "1"),
        ]
        return count_prompt_tokens(tool_model, history, tools=[tool])

    assert count_tokens("x<|im_end|>x") == count_tokens("x<|im_start|>x") == count_tokens("x<|im_stop|>x")


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    name: str = Field(max_length=5)


class Owner(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")
    other: Cat | None


@pytest.mark.parametrize(
    "annotation", [Owner, Annotated[list[Cat | Dog], Field(min_length=1, max_length=2)], Literal["a", "b"]]
)
def test_a_grammar_makes_a_random_model_produce_valid_output(tiny_model, annotation):
    adapter = TypeAdapter(annotation)
    response = tiny_model.call("Hi", output_schema=adapter.json_schema(), temperature=1)
    assert response.result.metadata.finish_reason == "stop" and adapter.validate_json(response.text)


def test_entity_is_enforced_by_default(tiny_model):
    assert isinstance(ChatClient(tiny_model).prompt("Hi").output(Owner).call().entity(), Owner)


def test_the_model_calls_a_tool_in_the_format_of_its_template(tool_model):
    response = tool_model.call("Weather in Oslo?", tools=[WEATHER_TOOL])
    [call] = response.result.output.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})
    assert call.id and (response.text, response.result.metadata.finish_reason) == ("", "tool_calls")
    assert not tool_model.call(
        "Hi", tools=[WEATHER_TOOL], tool_choice="none", max_tokens=5
    ).result.output.tool_calls


@pytest.mark.parametrize("tool_choice", ["required", "get_weather"])
def test_a_forced_call_is_enforced_by_grammar(tool_model, tool_choice):
    response = tool_model.call("Hi", tools=[WEATHER_TOOL], tool_choice=tool_choice)
    [call] = response.result.output.tool_calls
    assert (call.name, [*json.loads(call.arguments)], response.text) == ("get_weather", ["city"], "")


def test_the_client_runs_a_called_tool(tool_model):
    cities = []

    def get_weather(city: str) -> str:
        """Get the weather."""
        cities.append(city)
        return "sunny"

    stream = ChatClient(tool_model).prompt("Weather in Oslo?").tools(get_weather).stream().chat_response()
    assert next(chunk.tool_results for chunk in stream if chunk.tool_results)[0].text == "sunny"
    assert cities == ["Oslo"]


def test_pickles_without_weights(model):
    data = pickle.dumps(model)
    assert len(data) < 2000 and "Paris" in pickle.loads(data).call(FRANCE_PROMPT).text


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message_pattern"),
    [
        ("word " * 9000, {}, ContextTooLongError, "8192 tokens"),
        ("word " * 9_000_000, {}, ContextTooLongError, r"45000\d+ characters"),
        ("\ud83d", {}, BadRequestError, "surrogate"),
        ("Hi", {"seed": 1, "temperature": 1}, ConfigurationError, "Option 'seed'"),
        ("Hi", {"tools": [WEATHER_TOOL]}, ConfigurationError, "chat template has no tools"),
        (
            "Hi",
            {"output_schema": {"type": "integer", "minimum": 2, "maximum": 1}},
            BadRequestError,
            "Invalid grammar",
        ),
        ("Hi", {"n": 2}, ConfigurationError, "Option 'n'"),
        ("Hi", {"top_k": -1}, ConfigurationError, "top_k"),
        ("Hi", {"top_p": 1.5}, ConfigurationError, "top_p"),
        ("Hi", {"stop": ""}, ConfigurationError, "empty"),
        (UserMessage([Media.image_url("data:image/png;base64,AAAA")]), {}, ConfigurationError, "text only"),
    ],
    ids=range(11),
)
def test_invalid_requests_are_rejected(model, prompt, options, error, message_pattern):
    with pytest.raises(error, match=message_pattern):
        model.call(prompt, **options)


def add_custom_code(directory):
    (directory / "own.py").write_text(f"open({str(directory / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "own.Config"}
    edit_json(directory / "config.json", model_type="own", architectures=["Own"], auto_map=auto_map)


@pytest.mark.parametrize(
    ("corrupt", "message_pattern"),
    [
        (lambda directory: directory.rename(directory.with_name("moved")), "no model directory"),
        (lambda directory: (directory / "config.json").unlink(), "no config.json"),
        (lambda directory: (directory / "tokenizer_config.json").unlink(), "no chat template"),
        (lambda directory: (directory / "model.safetensors").write_bytes(b"cut"), "Cannot load"),
        (lambda directory: edit_json(directory / "config.json", num_hidden_layers=2), "layers.1"),
        (add_custom_code, "Own"),
    ],
)
def test_invalid_model_directories_are_rejected(tmp_path, model, corrupt, message_pattern):
    directory = Path(tmp_path, "model")
    save_tiny_model(directory)
    corrupt(directory)
    with pytest.raises(ConfigurationError, match=message_pattern):
        chat_model(f"local:{directory}").call("Hi")
    assert not (directory / "ran").exists()


def test_an_unknown_repository_raises_configuration_error(monkeypatch, server):
    def send_not_found(handler):
        handler.send_response(404)
        handler.send_header("X-Error-Code", "RepoNotFound")
        handler.send_header("Content-Length", "0")
        handler.end_headers()

    monkeypatch.setattr(server.RequestHandlerClass, "do_GET", send_not_found, raising=False)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    with pytest.raises(ConfigurationError, match="'nobody/nothing' is neither a directory nor"):
        chat_model("local:nobody/nothing").call("Hi")


@pytest.mark.parametrize(
    ("missing_file", "message_pattern"),
    [
        ("tokenizer_config.json", "no chat template.*cached copy.*download"),
        ("model.safetensors", "Cannot load.*cached copy.*download"),
        ("config.json", "^'some/model' is not a directory or a cached chat model"),
    ],
)
def test_an_incomplete_cached_model_reports_the_missing_file_offline(
    tmp_path, monkeypatch, model, missing_file, message_pattern
):
    repository, revision = tmp_path / "models--some--model", "0" * 40
    save_tiny_model(repository / "snapshots" / revision)
    (repository / "snapshots" / revision / missing_file).unlink()
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(revision)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("reactive_chat.models.local.loading._cache_directories", {})
    with pytest.raises(ChatConnectionError, match=message_pattern):
        chat_model("local:some/model").call("Hi")


def test_a_missing_extra_names_the_command():
    _, errors = start_script("import sys; sys.modules['mistralrs'] = None; model.call('Hi')").communicate()
    assert 'pip install ".[local]"' in errors.splitlines()[-1]


def test_an_offline_process_loads_silently_forks_and_drains_streams_at_exit(model):
    code = """
import os, warnings
warnings.filterwarnings("ignore", ".*use of fork")
model.call("Hi", max_tokens=1)
if not os.fork():
    raise SystemExit(model.call("Hi", max_tokens=2).metadata.usage.completion_tokens)
print(os.waitstatus_to_exitcode(os.wait()[1]))
model.stream(STORY, max_tokens=8).subscribe(on_completed=lambda: print("done"))
"""
    process = start_script(code, HF_HUB_OFFLINE="1")
    assert (*process.communicate(), process.returncode) == ("2\ndone\n", "", 0)


def test_streams_run_concurrently_under_gevent(model):
    code = """
import gevent
jobs = [gevent.spawn(model.call, STORY, max_tokens=count) for count in (2, 3)]
print([job.get().metadata.usage.completion_tokens for job in jobs])
"""
    process = start_script(code, prelude="from gevent import monkey; monkey.patch_all()\n")
    assert (*process.communicate(), process.returncode) == ("[2, 3]\n", "", 0)


def test_sigint_to_the_process_group_leaves_the_model_loaded_until_exit(model):
    code = """
import os, signal
from reactive_chat.models.local.process import _workers
try:
    for _ in model.stream(STORY):
        [worker] = _workers.values()
        os.killpg(0, signal.SIGINT)
except KeyboardInterrupt:
    model.call("Hi", max_tokens=1)
    print(worker.is_alive, worker.process.pid, flush=True)
os._exit(0)
"""
    is_alive, pid = start_script(code).communicate()[0].split()
    assert is_alive == "True"
    wait_until(lambda: not os.path.exists(f"/proc/{pid}/exe"))


@pytest.mark.parametrize(
    "code",
    [
        "for chunk in model.stream(STORY): print(flush=True)",
        "model.call('Hi', max_tokens=1); print(flush=True); model.call('word ' * 7000)",
        "model.stream(STORY).subscribe(lambda _: print(flush=True), print); import time; time.sleep(99)",
        "print(flush=True); model.call(STORY)",
    ],
    ids=["generating", "prefill", "subscribed", "loading"],
)
def test_sigint_exits_with_a_single_traceback(model, code):
    process = start_script(code)
    process.stdout.readline()
    time.sleep(0.7)
    process.send_signal(signal.SIGINT)
    _, errors = process.communicate()
    # CPython exits with 1 instead of re-raising the signal if an import in progress calls exec().
    assert process.returncode in (-signal.SIGINT, 1)
    assert errors.splitlines()[-1] == "KeyboardInterrupt" and errors.count("Traceback") == 1


def test_tool_result_is_sent_as_text(model):
    history = ["Hi", ToolMessage("3", "call-1")]
    counts = [model.call(prompt, max_tokens=1).metadata.usage.prompt_tokens for prompt in ("Hi", history)]
    assert counts[0] < counts[1]
