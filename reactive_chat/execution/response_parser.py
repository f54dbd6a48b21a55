"""Passes a response body through its framer and decoder, and checks that it is complete."""

import re

import msgspec

from reactive_chat._internal.lazy_regex import compile_lazily
from reactive_chat.domain import errors
from reactive_chat.domain.errors import MalformedStreamError, TruncatedStreamError
from reactive_chat.domain.frozen import freeze
from reactive_chat.domain.tool_arguments import is_truncated_json
from reactive_chat.execution.assembler import Assembler
from reactive_chat.providers.error_parsing import parse_error_body, summarize_body
from reactive_chat.providers.wire import Decoder
from reactive_chat.transport.framing.base import ErrorEvent, Framer, Unframed

# Decoders raise these for invalid JSON, and for JSON that does not match the protocol's schema.
_DECODE_ERRORS = (msgspec.DecodeError, ValueError, TypeError, LookupError, AttributeError, OverflowError)
_ESCAPES = compile_lazily(
    rb'(?P<low_first>"\\ud[c-f]\w\w)|\\ud[89ab]\w\w\\ud[c-f]\w\w|(?P<high_last>\\ud[89ab]\w\w)(?=")'
    rb"|(?P<lone>\\ud[89a-f]\w\w)|\\.",
    re.IGNORECASE,
)
# Python servers send these in logprobs. Strings are matched only so that they are skipped.
_NON_FINITE_NUMBERS = compile_lazily(rb'"(?:[^"\\]++|\\.)*+"?|-?Infinity|NaN')
_FINITE_REPLACEMENTS = {b"-Infinity": b"-9999.0", b"Infinity": b"9999.0", b"NaN": b"null"}


class ResponseParser(msgspec.Struct):
    framer: Framer
    _decoder: Decoder
    _out: Assembler
    raw: bool
    _high_surrogates: dict[bytes, bytes] = {}

    def close(self, truncation: TruncatedStreamError | None) -> None:
        """Handle the end of the body, which `truncation` marks as abnormal. Raise if it is incomplete."""
        out = self._out
        if not out.ended:
            events = self.framer.close()
            is_unframed = bool(events) and isinstance(events[0], Unframed)
            if is_unframed and not events[0].startswith((b"{", b"[")):
                raise _build_body_error("The response is not an event stream", events[0])
            try:
                self.decode(events)
            except MalformedStreamError:
                if truncation or is_truncated_json(events[-1]) or b"[DONE]".startswith(events[-1]):
                    raise truncation or TruncatedStreamError("The stream was truncated mid-event") from None
                raise
            if is_unframed and not (out.has_candidates or out.ended):
                raise _build_body_error("The JSON response contains no answer", events[0])
            if not (out.ended or (not truncation and (is_unframed or out.all_finished))):
                raise truncation or TruncatedStreamError("The stream was truncated before its final event")
        try:
            self._decoder.close()
        except RecursionError, errors.InvalidDataError:
            raise MalformedStreamError("An event's JSON is nested too deeply") from None
        except _DECODE_ERRORS as error:
            raise MalformedStreamError(f"An event is malformed ({error})") from None
        out.check_finish_reasons()

    def decode(self, events: list[bytes]) -> bool:
        """Decode the `events` of `framer`. Return True if there is one other than a keep-alive."""
        out, feed = self._out, self._feed_with_raw if self.raw else self._decoder.feed
        out.keep_alives = 0
        for event in events:
            if type(event) is ErrorEvent:
                raise parse_error_body(event)
            try:
                try:
                    feed(event)
                except msgspec.DecodeError:
                    if (repaired := self._repair_json(event)) == event:
                        raise
                    feed(repaired)
            except RecursionError, errors.InvalidDataError:
                raise MalformedStreamError("An event's JSON is nested too deeply") from None
            except _DECODE_ERRORS as error:
                if event.strip() == b"null":
                    out.keep_alive()
                    continue
                if re.match(rb'\[\s*{\s*"error"', event):
                    raise parse_error_body(event) from None
                if isinstance(error, errors.ChatError) and not isinstance(error, ValueError):
                    raise
                raise _build_body_error(f"An event is malformed ({error})", event) from None
            if out.ended:
                break
        return len(events) > out.keep_alives

    def _feed_with_raw(self, event: bytes) -> None:
        if event.startswith(b"{"):
            self._out.set_raw_event(freeze(msgspec.json.decode(event)))
        self._decoder.feed(event)

    def _repair_json(self, event: bytes) -> bytes:
        """Replace non-finite numbers and lone surrogates. A trailing high surrogate joins the next event."""
        candidate_key = b",".join(re.findall(rb'[iI]ndex":\s*(\d+)', event))
        high_surrogate = self._high_surrogates.pop(candidate_key, None)

        def repair_escape(match: re.Match[bytes]) -> bytes:
            if match["low_first"]:
                return b'"' + high_surrogate + match[0][1:] if high_surrogate else rb'"\ufffd'
            if match["high_last"]:
                self._high_surrogates[candidate_key] = match[0]
                return b""
            return rb"\ufffd" if match["lone"] else match[0]

        event = _ESCAPES.sub(repair_escape, event)
        return _NON_FINITE_NUMBERS.sub(lambda match: _FINITE_REPLACEMENTS.get(match[0], match[0]), event)


def _build_body_error(reason: str, body: bytes) -> MalformedStreamError:
    return MalformedStreamError(summarize_body(body, f"{reason}: "))
