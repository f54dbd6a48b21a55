"""Converts messages and runs to the JSON that the page displays. Only an answer is Markdown."""

import re

from markdown_it import MarkdownIt

from reactive_chat import Flux

UPDATE_INTERVAL_SECONDS = 0.05
MAX_CHARACTERS_PER_UPDATE = 2000

# This preset escapes raw HTML and rejects `javascript:` links. An image's URL could leak the conversation.
markdown = MarkdownIt("js-default").disable("image")


def render_table_cell(renderer, tokens, index, options, environment):
    """Replace the alignment's style attribute, which the Content Security Policy forbids, with a class."""
    if style := tokens[index].attrs.pop("style", None):
        tokens[index].attrs["class"] = style.replace("text-align:", "align-")
    return renderer.renderToken(tokens, index, options, environment)


markdown.add_render_rule("th_open", render_table_cell)
markdown.add_render_rule("td_open", render_table_cell)


def get_text(message):
    return message.text or getattr(message, "refusal", None) or ""


def render_message(role, text):
    return {"role": role, "text": text} if role == "user" else {"role": role, "html": markdown.render(text)}


def render_turn(turn):
    messages = [render_message(message.role, get_text(message)) for message in turn.messages]
    return {"messages": messages, "ending": turn.finish_reason if turn.status == "completed" else turn.status}


class AnswerRenderer:
    """Renders a growing answer in linear time: a closed block once, and the open blocks at a bounded rate."""

    def __init__(self):
        self.deltas, self.open_text = [], ""
        self.rendered_length = self.allowed_length = 0

    def append(self, text):
        self.deltas.append(text)
        self.open_text += text

    def render_update(self):
        """Return a list of at most one update. Call it once per interval, also if no text has arrived."""
        self.allowed_length += MAX_CHARACTERS_PER_UPDATE
        if not self.rendered_length < len(self.open_text) <= self.allowed_length:
            return []
        tokens = markdown.parse(self.open_text)
        starts = [index for index, token in enumerate(tokens) if token.level == 0 and token.map]
        # Two blocks stay open, because an incomplete line such as "2" can still join a preceding list.
        open_index = starts[-2] if len(starts) > 2 else 0
        if open_index:
            self.open_text = re.split(r"\r\n?|\n", self.open_text, maxsplit=tokens[open_index].map[0])[-1]
        self.rendered_length, self.allowed_length = len(self.open_text), 0
        closed_html, open_html = (
            markdown.renderer.render(part, markdown.options, {})
            for part in (tokens[:open_index], tokens[open_index:])
        )
        return [{"role": "assistant", "closed_html": closed_html, "open_html": open_html}]

    def render_whole(self):
        """Return the complete answer, in which links to later definitions resolve."""
        return render_message("assistant", "".join(self.deltas))


async def render_run(events):
    """Yield the updates for a run's `events`, and the chunks that have its finish reasons and usage."""
    answer = AnswerRenderer()
    # An error would discard the open buffer, so it passes through as an item.
    items = events.map(lambda event: event.chunk).catch(lambda error, _: Flux.just(error))
    async for batch in items.buffer_with_time(UPDATE_INTERVAL_SECONDS):
        for item in batch:
            if isinstance(item, Exception):
                yield answer.render_whole()
                raise item
            for message in item.steering_messages:
                yield answer.render_whole()
                yield render_message("user", message.text)
                answer = AnswerRenderer()
            if item.result and item.result.output:
                answer.append(get_text(item.result.output))
            if item.is_finishing:
                yield item
        for update in answer.render_update():
            yield update
    yield answer.render_whole()
