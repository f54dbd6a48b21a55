"""Renders a response as HTML for a Markdown output: text, reasoning, tool calls and a metadata footer.

Styles are inline, because front ends strip style sheets. Colors are inherited or translucent, for any theme.
"""

from collections.abc import Iterator, Mapping

import msgspec

from reactive_chat.domain.media import Media
from reactive_chat.domain.messages import AssistantMessage, ToolMessage
from reactive_chat.domain.parts import Reasoning, ToolCall, ToolCallDelta
from reactive_chat.domain.response import ChatResponse
from reactive_chat.notebook._markdown import escape_html, escape_text, render_code_block, render_markdown

type _Results = dict[str, ToolMessage]

_GRAY = "rgba(128,128,128,0.35)"
_MUTED_STYLE = "font-size:0.85em;opacity:0.7"
_COLUMN_STYLE = f"flex:1 1 16em;min-width:0;padding:0.6em 0.9em;border:1px solid {_GRAY};border-radius:6px"


def render_message_card(message: AssistantMessage) -> str:
    return "\n\n".join(_render_message(message, {}, is_live=False)) or _render_muted("empty message")


def render_response_card(
    response: ChatResponse, *, is_live: bool = False, is_json: bool = False, error: Exception | None = None
) -> str:
    (_, resumed_results), *rounds = _group_rounds(response)
    generations = [generation for generation in response.generations if generation.output is not None]
    repeats_output = generations and rounds and rounds[-1][0] == generations[0].output
    last_results = rounds.pop()[1] if repeats_output else {}
    blocks = [_render_tool_call(result.name, None, result) for result in resumed_results.values()]
    for message, results in rounds:
        blocks += _render_message(message, results, is_live=False)
    for generation in generations:
        if len(generations) > 1:
            blocks.append(_render_muted(f"Candidate {generation.index}"))
        blocks += _render_message(generation.output, last_results, is_live=is_live, is_json=is_json)
    if error:
        blocks.append(_render_alert(f"{type(error).__name__}: {error}"))
    if footer := " · ".join(_format_metadata(response, is_live=is_live)):
        blocks.append(_render_muted(footer))
    return "\n\n".join(blocks) or _render_muted("empty response")


def render_columns(cards: Mapping[str, str]) -> str:
    inner = "".join(
        f'<div style="{_COLUMN_STYLE}"><div style="font-weight:bold;margin-bottom:0.5em">'
        f"{escape_text(str(label))}</div>\n\n{card}\n\n</div>"
        for label, card in cards.items()
    )
    return f'<div style="display:flex;flex-wrap:wrap;gap:0.8em">{inner}</div>'


def _group_rounds(response: ChatResponse) -> list[tuple[AssistantMessage, _Results]]:
    """Pair each assistant message with its tool results by call id. Ids can repeat between rounds.

    The first entry holds the results of approved calls from a previous run.
    """
    rounds: list[tuple[AssistantMessage, _Results]] = [(AssistantMessage(), {})]
    for message in response.messages or response.tool_results:
        if isinstance(message, AssistantMessage):
            rounds.append((message, {}))
        elif isinstance(message, ToolMessage):
            rounds[-1][1][message.tool_call_id] = message
    return rounds


def _render_message(
    message: AssistantMessage, results: _Results, *, is_live: bool, is_json: bool = False
) -> Iterator[str]:
    parts = message.parts
    if reasoning := message.reasoning.strip():
        # A redraw resets <details>, so the user could not keep it open while it streams.
        is_streaming = is_live and isinstance(parts[-1], Reasoning)
        yield _render_details("Reasoning", render_markdown(reasoning), is_open=is_streaming)
    # Use the joined text, because citations split it into parts, even within a sentence.
    if message.text.strip():
        yield _render_json(message.text) if is_json else render_markdown(message.text)
    if message.refusal:
        yield _render_alert(f"Refused: {message.refusal}")
    for part in parts:
        if isinstance(part, ToolCall):
            yield _render_tool_call(part.name, part.arguments, results.get(part.id))
        elif isinstance(part, ToolCallDelta):
            yield _render_tool_call(part.name, part.arguments, None, " (incomplete)")
        elif isinstance(part, Media):
            yield _render_muted(f"Attached: {part.name or part.mime_type}")


def _render_json(text: str) -> str:
    try:
        return render_code_block(msgspec.json.format(text))
    except ValueError:  # Such as JSON in a code fence.
        return render_markdown(text)


def _render_tool_call(name: str, arguments: str | None, result: ToolMessage | None, suffix: str = "") -> str:
    title = f"Tool call <code>{escape_html(name)}</code>{suffix}"
    body = "" if arguments is None else render_code_block(arguments)
    body += _render_muted("Result") + render_code_block(result.text) if result else ""
    return _render_details(f"{title} (failed)" if result and result.is_error else title, body)


def _format_metadata(response: ChatResponse, *, is_live: bool) -> Iterator[str]:
    usage, timing = response.metadata.usage, response.metadata.timing
    if response.metadata.model:
        yield response.metadata.model
    if usage:
        prefix = "~" if usage.estimated else ""
        counts = {"in": usage.prompt_tokens, "out": usage.completion_tokens}
        if known := [f"{prefix}{count:,} {label}" for label, count in counts.items() if count is not None]:
            yield f"tokens: {', '.join(known)}"
        elif usage.total_tokens is not None:
            yield f"tokens: {prefix}{usage.total_tokens:,}"
    if timing and timing.total is not None:
        yield f"{timing.total:.2f} s"
    if is_live:
        yield "streaming…" if response.generations else "waiting…"
    else:
        reasons = (generation.metadata.finish_reason for generation in response.generations)
        yield from dict.fromkeys(filter(None, reasons))


def _render_details(title: str, body: str, *, is_open: bool = False) -> str:
    return (
        f'<details{" open" if is_open else ""} style="margin:0 0 0.6em">'
        f'<summary style="cursor:pointer;{_MUTED_STYLE}">{title}</summary>'
        f'<div style="margin:0.4em 0 0 0.25em;padding-left:0.9em;border-left:2px solid {_GRAY}">'
        f"\n\n{body}\n\n</div></details>"
    )


def _render_muted(text: str) -> str:
    return f'<div style="margin-top:0.4em;{_MUTED_STYLE}">{escape_text(text)}</div>'


def _render_alert(text: str) -> str:
    style = "margin:0.5em 0;padding:0.4em 0.8em;border-left:3px solid #e5534b;background:rgba(229,83,75,0.12)"
    return f'<div style="{style}">{escape_text(text)}</div>'
