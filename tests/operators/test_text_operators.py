import asyncio
import json
import re
import threading
from itertools import pairwise
from pathlib import Path

import pytest
import reactivex
from hypothesis import given, settings
from hypothesis import strategies as st
from reactivex import operators as ops
from reactivex.subject import ReplaySubject

from reactive_chat import (
    AssistantMessage,
    ChatError,
    ChatResponse,
    ChatResponseMetadata,
    ConfigurationError,
    Generation,
    GenerationMetadata,
    ToolMessage,
)
from reactive_chat import operators as chat
from reactive_chat.domain.parts import ProviderState, Reasoning, Refusal, Text, ToolCall, ToolCallDelta
from tests.support.openai_chat import create_mock_model, encode_response
from tests.support.server import Reply

MASK = "[REDACTED]"
SPLIT_OFFSETS = st.lists(st.integers(0, 60), max_size=25)
with_250_examples = settings(max_examples=250)


def generate_texts(*words):
    return st.lists(st.sampled_from(words), max_size=16).map("".join)


def split_text(text, offsets):
    return [text[a:b] for a, b in pairwise([0, *sorted(offsets), None])]


def make_chunk(content="", finish=None, index=0, run_id=None, **metadata):
    generation = Generation(AssistantMessage(content), GenerationMetadata(finish, **metadata), index)
    return ChatResponse([generation], ChatResponseMetadata(run_id=run_id))


def apply_operators(items, *operators):
    return list(reactivex.from_iterable(items).pipe(*operators))


def aggregate_generation(items, operator):
    return apply_operators(items, operator, chat.aggregate())[0].result


@with_250_examples
@given(
    generate_texts("a", "b", "ab", " "),
    SPLIT_OFFSETS,
    st.sampled_from([Text, Reasoning, Refusal]),
    st.booleans(),
)
def test_redact_is_independent_of_chunk_boundaries(text, offsets, part_type, has_finish_reason):
    chunks = [make_chunk([part_type(fragment)]) for fragment in split_text(text, offsets)] + [
        make_chunk(finish="stop")
    ] * has_finish_reason
    parts = aggregate_generation(chunks, chat.redact("aba", "abab", "bb")).output.parts
    assert "".join(part.text for part in parts) == re.sub("abab|aba|bb", MASK, text)


@pytest.mark.parametrize(
    "pattern", [r"\ba{2,4}\b", "(?i)A(b|ab){1,3}?", "(?<=b )a{1,2}(?!b )", "^ab", "b$", "(?m)^a.{0,3}b$"]
)
@with_250_examples
@given(generate_texts("a", "b", "ab", " ", "\n"), SPLIT_OFFSETS)
def test_redact_patterns_are_independent_of_chunk_boundaries(pattern, text, offsets):
    result = aggregate_generation(
        map(make_chunk, split_text(text, offsets)), chat.redact(re.compile(pattern))
    )
    assert result.output.text == re.sub(pattern, MASK, text)


@with_250_examples
@given(generate_texts('é"😀', "é", "\\", "n", "\n", "😀", '"'), SPLIT_OFFSETS, st.booleans())
def test_redacted_tool_arguments_are_valid_json(text, offsets, ensure_ascii):
    arguments = json.dumps({"a": text, "b": [-91234.5, 7]}, ensure_ascii=ensure_ascii)
    chunks = [
        make_chunk([ToolCallDelta(0, "c", "f", fragment)]) for fragment in split_text(arguments, offsets)
    ]
    chunks.append(make_chunk([ToolCall("c", "function", "f", arguments)], "tool_calls"))
    outputs = [c.result.output for c in apply_operators(chunks, chat.redact('é"😀', "123", "n"))]
    joined = "".join(delta.arguments for output in outputs for delta in output.tool_call_deltas)
    assert joined == outputs[-1].tool_calls[0].arguments
    assert json.loads(joined) == {"a": re.sub('é"😀|n', MASK, text), "b": [MASK, 7]}


@given(SPLIT_OFFSETS)
def test_redact_removes_logprobs_of_secret_tokens(offsets):
    tokens = [b"a ", *filter(None, split_text("密码x".encode(), offsets)), b" z"]
    chunks = [make_chunk(logprobs=[{"token": "?", "bytes": list(token)}]) for token in tokens]
    logprobs = aggregate_generation(chunks, chat.redact("密码x")).metadata.logprobs
    assert [bytes(entry["bytes"]) for entry in logprobs] == [b"a ", b" z"]


def test_redact_covers_every_chunk_field_and_the_error():
    state, data = ProviderState("p", {"k": "hunter2"}), {"hunter2": ["hunter2"]}
    message = AssistantMessage([Reasoning("hunter2", ProviderState("signed")), state, Text("a", state)], data)
    result = ToolMessage(["hun", "ter2"], "c")
    response = ChatResponse(
        [Generation(message, GenerationMetadata("stop", extras=data))],
        ChatResponseMetadata(provider_metadata=data, raw={"text": "hunt"}),
        [result],
        [message, result],
    )
    [redacted] = apply_operators([response], chat.redact("hunter2"))
    assert not re.search("hun|signed", redacted.to_json()) and redacted.text == "a"
    with pytest.raises(ChatError, match=r"bad \[REDACTED") as exc_info:
        reactivex.throw(ChatError("bad hunter2", partial=response)).pipe(chat.redact("hunter2")).run()
    assert "hun" not in exc_info.value.partial.to_json()


@pytest.mark.parametrize(("text", "expected"), [("is hunter", f"is {MASK}"), ("oh", "oh")])
def test_redact_masks_a_buffered_secret_prefix_on_error(text, expected):
    error, received = ChatError("cut", partial=make_chunk(text)), []
    source = reactivex.concat(reactivex.of(make_chunk(text)), reactivex.throw(error))
    with pytest.raises(ChatError):
        for fragment in source.pipe(chat.redact("hunter2"), chat.extract_text()):
            received.append(fragment)
    assert "".join(received) == error.partial.text == expected


def test_redact_preserves_the_position_of_provider_state():
    parts = Reasoning("oh", ProviderState("a")), Text("ah", ProviderState("b")), Text("!")
    assert (
        aggregate_generation([make_chunk([part]) for part in parts], chat.redact("hunter2")).output.parts
        == parts
    )


def test_redact_flushes_buffered_text_before_the_next_part():
    parts = Reasoning("oh"), Text("ah"), ToolCallDelta(0, "c", "f", "{}")
    assert (
        aggregate_generation([make_chunk([part]) for part in parts], chat.redact("hunter2")).output.parts
        == parts
    )


@given(SPLIT_OFFSETS)
def test_redact_matches_a_secret_across_interleaved_parts(offsets):
    fragments = split_text("a hunter2 hut", offsets)
    chunks = [
        make_chunk([part])
        for fragment in fragments
        for part in (Reasoning(fragment), Text(fragment), ToolCallDelta(0))
    ]
    output = aggregate_generation(chunks, chat.redact("hunter2")).output
    for text in (output.text, output.reasoning):
        assert re.fullmatch(r"a (h|hu|hun)?\[REDACTED] hut", text)


def test_split_reasoning_applies_to_the_partial_response_of_an_error(server):
    server.reply(Reply(*encode_response("<think>H", "m</think>Hi <")[:3]))
    with pytest.raises(ChatError) as exc_info:
        create_mock_model(server).stream("Hi").pipe(chat.split_reasoning(), chat.redact("Hi")).run()
    output = exc_info.value.partial.result.output
    assert (output.reasoning, output.text) == ("Hm", f"{MASK} <")


def test_redact_matches_each_run_and_candidate_separately():
    chunks = [make_chunk(text, None, i, run) for text in ("hun", "ter2") for run in "ab" for i in (0, 1)]
    assert [c.result.output.text for c in apply_operators(chunks, chat.redact("hunter2"))] == [""] * 4 + [
        MASK
    ] * 4


@pytest.mark.parametrize("operator", [chat.redact("sk-1", re.compile(r"\d{4}")), chat.split_reasoning()])
def test_chunk_without_a_match_is_not_copied(operator):
    plain_chunk = make_chunk("Hello there")
    assert apply_operators([plain_chunk], operator)[0] is plain_chunk


@pytest.mark.parametrize("secret", ["", None, *map(re.compile, ["a+", "a?", "a(?=b*)", r"(a)\1", b"a"])])
def test_invalid_secrets_are_rejected(secret):
    with pytest.raises(ConfigurationError):
        chat.redact(secret)


@with_250_examples
@given(generate_texts("<think>", "</think>", "<", "</th", "a", "\n"), SPLIT_OFFSETS, st.booleans())
def test_split_reasoning_is_independent_of_chunk_boundaries(text, offsets, starts_inside):
    output = aggregate_generation(
        map(make_chunk, split_text(text, offsets)), chat.split_reasoning(starts_inside=starts_inside)
    ).output
    fragments = re.split(r"(?s)<think>(.*?)(?:</think>|\Z)", "<think>" * starts_inside + text)
    assert output.text == "".join(fragments[::2])
    assert output.reasoning == "".join(fragment.replace("<think>", "") for fragment in fragments[1::2])


@with_250_examples
@given(generate_texts("Dr", "etc", ".", ". ", "3", "A", "b", " ", "\n", "。", "好", '"', "!"), SPLIT_OFFSETS)
def test_sentences_is_independent_of_chunk_boundaries_and_drops_no_text(text, offsets):
    sentences = apply_operators(map(make_chunk, split_text(text, offsets)), chat.sentences())
    assert sentences == apply_operators([text], chat.sentences())
    assert "".join("".join(sentences).split()) == "".join(text.split())


@pytest.mark.parametrize(
    "delimited_text",
    [
        "Dr. Li paid 3.50, e.g. in cash. |Really?! |Yes",
        "他说“好。”|价格是3.5元。|对",
        '"Hi!" she said. |Pens etc. are here, etc. |J. K. left.\n|1. One\n|2. Two',
    ],
)
def test_sentence_boundaries(delimited_text):
    assert apply_operators(delimited_text.replace("|", ""), chat.sentences()) == [
        sentence.strip() for sentence in delimited_text.split("|")
    ]


def test_sentences_flush_for_a_tool_call_but_not_when_cancelled():
    chunks = [
        make_chunk("Wait"),
        make_chunk([ToolCallDelta(0)]),
        make_chunk("So"),
        make_chunk(finish="stop"),
        make_chunk("Half"),
    ]
    assert apply_operators([*chunks, make_chunk(finish="cancelled")], chat.sentences()) == ["Wait", "So"]


def test_oversized_sentence_is_split_at_word_boundaries():
    sentences = apply_operators(["word " * 2000], chat.sentences())
    assert max(map(len, sentences)) <= 2000 and " ".join(sentences).split() == ["word"] * 2000


def test_the_speech_recipe_drops_queued_work(server):
    server.reply(Reply(*encode_response(*[f"Line {number} is here. " for number in range(30)])))
    recipe = re.search(r"(?s)def speak.*?\n\n\n", (Path(__file__).parents[2] / "docs/text.md").read_text())
    namespace, interrupted, synthesized, started, played = (
        {"chat": chat, "ops": ops},
        ReplaySubject(1),
        [],
        [],
        [],
    )
    exec(recipe[0], namespace)
    playback_cancelled = threading.Event()

    async def synthesize_audio(sentence):
        synthesized.append(sentence)
        return sentence

    async def play_audio(audio):
        started.append(audio)
        if len(started) == 2:
            interrupted.on_next(None)
            try:
                await asyncio.sleep(60)
            finally:
                playback_cancelled.set()
        played.append(audio)

    async def main():
        async for _ in namespace["speak_answer"](
            create_mock_model(server).stream("Hi"), synthesize_audio, play_audio, interrupted
        ):
            pass
        assert await asyncio.to_thread(playback_cancelled.wait, 30)
        await asyncio.sleep(0.1)  # Any queued sentence that was not dropped would start here.

    asyncio.run(main())
    assert played == ["Line 0 is here."] and len(started) == 2 and len(synthesized) < 10


def test_non_string_replacement_is_rejected_at_construction():
    with pytest.raises(ConfigurationError, match="replacement must be a str"):
        chat.redact("secret", replacement=None)


@pytest.mark.parametrize("split_index", range(1, 7))
def test_redact_masks_a_secret_that_spans_signed_reasoning_blocks(split_index):
    first, second = ProviderState("first"), ProviderState("second")
    parts = (
        Reasoning("is " + "hunter2"[:split_index], first),
        Reasoning("hunter2"[split_index:], second),
        Text("a"),
    )
    output = aggregate_generation([make_chunk([part]) for part in parts], chat.redact("hunter2")).output
    assert output.parts == (Reasoning(f"is {MASK}"), Text("a"))


@pytest.mark.parametrize("last_part", [Reasoning("!", ProviderState("second")), Text("a")])
def test_redact_keeps_a_signed_block_that_ends_with_a_secret_prefix(last_part):
    parts = Reasoning("a hunter", ProviderState("first")), last_part
    output = aggregate_generation([make_chunk([part]) for part in parts], chat.redact("hunter2")).output
    assert output.parts == parts
