"""Decodes generateContent responses. The protocol has no terminal event: the stream ends with the body."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from reactive_chat.domain.media import Media, decode_base64
from reactive_chat.domain.parts import ProviderState, Reasoning, Text
from reactive_chat.domain.response import FinishReason
from reactive_chat.domain.usage import Usage, add_counts
from reactive_chat.providers.error_parsing import build_error
from reactive_chat.providers.finish_reasons import get_finish_reason
from reactive_chat.providers.gemini.calls import CallDecoder
from reactive_chat.providers.gemini.usage import add_gemini_detail
from reactive_chat.providers.wire import Decoder, Deltas, Json, omit_keys

_KNOWN_RESPONSE_KEYS = frozenset({"error", "candidates", "responseId", "modelVersion"})
_KNOWN_CANDIDATE_KEYS = frozenset({"content", "index", "finishReason", "logprobsResult"})
# Incremental fields: each event contains only the new entries.
_INCREMENTAL_KEYS = frozenset({"citationMetadata", "groundingMetadata", "urlContextMetadata"})


class _Part(msgspec.Struct, gc=False, rename="camel"):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None


class _Content(msgspec.Struct, gc=False):
    parts: list[_Part | None] | None = None


class _Candidate(msgspec.Struct, gc=False, rename="camel"):
    content: _Content | None = None
    index: int | None = None
    finish_reason: Any = None
    safety_ratings: Any = None
    citation_metadata: Any = None
    grounding_metadata: Any = None
    url_context_metadata: Any = None
    logprobs_result: Any = None


class _TokenCounts(msgspec.Struct, gc=False, rename="camel"):
    prompt_token_count: int | None = None
    tool_use_prompt_token_count: int | None = None
    cached_content_token_count: int | None = None
    candidates_token_count: int | None = None
    thoughts_token_count: int | None = None
    total_token_count: int | None = None


class _Response(msgspec.Struct, gc=False, rename="camel"):
    candidates: list[_Candidate | None] | None = None
    usage_metadata: _TokenCounts | None = None
    prompt_feedback: Any = None
    error: Any = None


_decode = msgspec.json.Decoder(_Response | list[msgspec.Raw], strict=False).decode


class ResponseDecoder(Decoder):
    def __init__(self, out: Deltas, origin: str) -> None:
        self._out = out
        self._origin = origin
        self._has_started = False
        self._counts: _TokenCounts | None = None
        self._has_output_count = False
        self._usage, self._model = Usage(), ""
        self._raw_usage: Json = {}
        self._calls: dict[int, CallDecoder] = {}
        self._is_complete: dict[int, bool] = {}
        self._extras: defaultdict[int, dict[str, Json]] = defaultdict(dict)

    def feed(self, event: bytes) -> None:
        try:
            response = _decode(event)
        except msgspec.DecodeError:
            if event.strip() not in (b"[DONE]", b""):  # Gateways append [DONE].
                raise
            return self._out.keep_alive()
        if isinstance(response, list):  # A gateway that drops alt=sse returns all events as one array.
            for item in response:
                if (data := bytes(item)) != b"null":
                    self.feed(data)
            return
        if (counts := response.usage_metadata) and counts != self._counts:
            self._read_usage(counts)
        candidates = response.candidates or []
        has_error_or_feedback = response.error or response.prompt_feedback
        is_fast_path = self._has_started and len(candidates) == 1 and not has_error_or_feedback
        candidate = candidates[0] if is_fast_path else None
        if candidate is None or (part := _get_plain_part(candidate)) is None or not part.text:
            self._read_response(msgspec.json.decode(event))
        elif part.thought:
            self._out.part(Reasoning(part.text), candidate.index or 0)
        else:
            self._out.text(part.text, candidate.index or 0)

    def _read_usage(self, counts: _TokenCounts) -> None:
        prompt = add_counts(counts.prompt_token_count, counts.tool_use_prompt_token_count)
        output = add_counts(counts.candidates_token_count, counts.thoughts_token_count)
        if prompt is None and output is None:
            return
        if prompt and prompt + (counts.candidates_token_count or 0) == counts.total_token_count:
            # Some API versions include thought tokens in the candidates' token count.
            output = counts.candidates_token_count or output
        self._counts = counts
        self._has_output_count |= output is not None
        cached, thoughts = counts.cached_content_token_count, counts.thoughts_token_count
        self._usage = Usage(prompt, output, None, cached, None, thoughts)
        self._out.usage(self._usage)

    def _read_response(self, data: Json) -> None:
        out, candidates = self._out, [item for item in data.get("candidates") or () if item is not None]
        out.identify(data.get("responseId"), data.get("modelVersion"))
        out.provider_metadata(omit_keys(data, _KNOWN_RESPONSE_KEYS))
        self._model = data.get("modelVersion") or self._model
        self._raw_usage |= data.get("usageMetadata") or {}
        has_progress = False
        for position, candidate in enumerate(candidates):
            self._has_started = True
            has_progress |= self._read_candidate(candidate, candidate.get("index", position) or 0)
        if data.get("error") or (not candidates and "code" in data and "message" in data):
            raise build_error(data)
        feedback = data.get("promptFeedback") or {}
        if (reason := feedback.get("blockReason")) and not (candidates and "UNSPECIFIED" in str(reason)):
            out.extras(feedback)
            out.finish(FinishReason.CONTENT_FILTER, str(reason))
        elif not has_progress:
            out.keep_alive()

    def _read_candidate(self, candidate: Json, index: int) -> bool:
        parts = [*filter(None, (candidate.get("content") or {}).get("parts") or ())]
        for part in parts:
            self._read_part(part, index)
        if logprobs := candidate.get("logprobsResult"):
            self._out.text("", index, list(_parse_logprobs(logprobs)))
        for key, item in candidate.items():
            if item and key in _INCREMENTAL_KEYS:
                _merge_extras(self._extras[index].setdefault(key, {}), item)
            elif item and key not in _KNOWN_CANDIDATE_KEYS:
                self._out.extras({key: item}, index)
        if raw := candidate.get("finishReason"):
            self._is_complete[index] = get_finish_reason(raw) is FinishReason.STOP
            self._out.finish(get_finish_reason(raw), str(raw), index)
        return bool(raw) or any(any(part.values()) or "functionCall" in part for part in parts)

    def _read_part(self, part: Json, index: int) -> None:
        out = self._out
        signature = {"thoughtSignature": value} if (value := part.get("thoughtSignature")) else {}
        if (call := part.get("functionCall")) is not None:
            state = self._make_state(signature | ({"has_id": True} if call.get("id") else {}))
            self._calls.setdefault(index, CallDecoder(out, index)).read_call(call, state)
        elif (blob := part.get("inlineData")) and not part.get("thought"):
            data = decode_base64(blob.get("data") or "")
            out.part(Media(blob.get("mimeType") or "application/octet-stream", data), index)
            if signature:
                out.part(ProviderState(self._origin, {"of_previous": signature}), index)
        elif not part.get("text") and part.keys() - {"text", "thought", "thoughtSignature"}:
            # Server-side code execution and tools, draft images, and unknown part types.
            out.part(ProviderState(self._origin, {"part": part}), index)
        elif part.get("thought"):
            out.part(Reasoning(part.get("text") or "", self._make_state(signature)), index)
        elif signature:
            out.part(Text(part.get("text") or "", self._make_state(signature)), index)
        else:
            out.text(part.get("text") or "", index)

    def _make_state(self, data: Json) -> ProviderState | None:
        return ProviderState(self._origin, data) if data else None

    def close(self) -> None:
        for index, calls in self._calls.items():
            if self._is_complete.get(index):
                calls.close_last_call()
        for index, extras in self._extras.items():
            self._out.extras(extras, index)
        counts = self._counts
        if counts and not self._has_output_count and counts.total_token_count is not None:
            # Google omits counts that are zero.
            prompt = add_counts(counts.prompt_token_count, counts.tool_use_prompt_token_count) or 0
            self._usage = Usage(prompt, max(counts.total_token_count - prompt, 0)).over(self._usage)
        if counts:
            self._out.usage(
                add_gemini_detail(self._usage, self._raw_usage, self._model, self._extras.values())
            )


def _get_plain_part(candidate: _Candidate) -> _Part | None:
    """Return the candidate's only part if it is unsigned and there is no other data, else None."""
    parts = candidate.content.parts if candidate.content else None
    sources = candidate.citation_metadata or candidate.grounding_metadata or candidate.url_context_metadata
    metadata = sources or candidate.finish_reason or candidate.safety_ratings or candidate.logprobs_result
    part = parts[0] if parts and len(parts) == 1 and not metadata else None
    return None if part is None or part.thought_signature else part


def _merge_extras(extras: Json, update: Json) -> None:
    for key, item in update.items():
        if not isinstance(item, list):
            extras[key] = item
        elif item != extras.get(key):
            extras.setdefault(key, []).extend([entry for entry in item if entry is not None])


def _parse_logprobs(result: Json) -> Iterator[Json]:
    """Convert `result` to the logprobs format of Chat Completions."""
    alternatives: Iterator[Json | None] = iter(result.get("topCandidates") or ())
    for chosen in result.get("chosenCandidates") or ():
        top_tokens = filter(None, (next(alternatives, None) or {}).get("candidates") or ())
        if chosen is not None:
            yield _parse_token(chosen) | {"top_logprobs": [_parse_token(token) for token in top_tokens]}


def _parse_token(token: Json) -> Json:
    return {"token": token.get("token", ""), "logprob": token.get("logProbability", 0.0)}
