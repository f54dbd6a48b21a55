"""Sends prompts and prints the responses, for a single prompt or an interactive session."""

import json
from contextlib import closing, suppress
from importlib import import_module
from typing import Any

from reactive_chat.cli.console import Console
from reactive_chat.cli.prompt_input import validate_text
from reactive_chat.client.spec import RequestSpec
from reactive_chat.domain.errors import AuthenticationError, ChatError, ConfigurationError
from reactive_chat.domain.meter import Ending, Status
from reactive_chat.domain.response import ChatResponse, FinishReason
from reactive_chat.operators import extract_text, on_end

_INPUT_PROMPT = "> "


class Conversation:
    def __init__(self, request: RequestSpec[Any], console: Console, *, as_json: bool) -> None:
        self._request = request
        self._console = console
        self._as_json = as_json

    def send_prompt(self, text: str) -> None:
        endings: list[Ending] = []
        # JSON is printed only at the end, so an interrupted response can still be retried.
        request = self._request.user(text).options(buffered=self._as_json)
        texts = request.stream().chat_response().pipe(on_end(endings.append), extract_text())
        try:
            with closing(iter(texts)) as deltas:
                for delta in deltas:
                    if not self._as_json:
                        self._console.write(delta)
        except KeyboardInterrupt:
            if endings:
                self._report_ending(endings[0])
            raise
        self._report_ending(endings[0])

    def run_interactive(self) -> None:
        """Read and send one prompt per line until end of input (Ctrl-D)."""
        if self._console.is_terminal:
            with suppress(ImportError):
                import_module("readline")  # Enables line editing and history in input().
        self._console.write_status("Ctrl-C stops an answer. Ctrl-D ends the conversation.")
        while True:
            try:
                self._run_turn()
            except KeyboardInterrupt:
                self._console.write_status("")
            except EOFError:
                return self._console.write_status("")

    def _run_turn(self) -> None:
        try:
            if (line := self._read_line()).strip():
                self.send_prompt(validate_text(line, "The input line"))
        except AuthenticationError, ConfigurationError:
            raise  # No later turn could succeed.
        except (ChatError, UnicodeDecodeError) as error:
            self._console.write_error(str(error))

    def _read_line(self) -> str:
        if self._console.is_terminal:
            return input(_INPUT_PROMPT)
        self._console.end_line()
        self._console.write_status(_INPUT_PROMPT, end="")
        return input()

    def _report_ending(self, ending: Ending) -> None:
        response = ending.response
        if ending.status is Status.COMPLETED and self._as_json:
            # ASCII-only JSON needs no further escaping on a terminal.
            self._console.write(json.dumps(response.to_dict(), separators=(",", ":")) + "\n")
        if response.result and (refusal := response.result.output.refusal):
            self._console.write_status(f"The model refused: {refusal}")
        self._console.write_status(_format_summary(response, is_complete=ending.status is Status.COMPLETED))


def _format_summary(response: ChatResponse, *, is_complete: bool) -> str:
    reason = response.result.metadata.finish_reason if response.result else None
    fields = [response.metadata.model, f"finish reason: {reason if is_complete else FinishReason.CANCELLED}"]
    if usage := response.metadata.usage:
        counts = {"prompt": usage.prompt_tokens, "completion": usage.completion_tokens}
        counts["total"] = usage.total_tokens
        if tokens := ", ".join(f"{count} {name}" for name, count in counts.items() if count is not None):
            fields.append(f"{'estimated tokens' if usage.estimated else 'tokens'}: {tokens}")
    return f"[{' | '.join(filter(None, fields))}]"
