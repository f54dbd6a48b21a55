"""Renders a model's chat template so that a control token in a message is encoded as ordinary text."""

import json
import re
from datetime import datetime
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import Any

from jinja2 import meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from reactive_chat.domain.errors import BadRequestError


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _raise_template_error(message: str) -> None:
    raise ValueError(message)


class ChatTemplate:
    """Inserts a random marker into each control token. The tokenizer deletes it after matching them."""

    def __init__(self, directory: Path, tokenizer_path: Path) -> None:
        """Read the model in `directory`, and write the tokenizer for its prompts to `tokenizer_path`."""
        config = read_json(directory / "special_tokens_map.json") | read_json(
            directory / "tokenizer_config.json"
        )
        path = directory / "chat_template.jinja"
        source = path.read_text("utf-8") if path.exists() else config.get("chat_template")
        if isinstance(source, list):
            source = next(entry["template"] for entry in source if entry["name"] == "default")
        if not source:
            raise ValueError("it has no chat template. Choose a chat or instruct model")
        # `generation` is a tag of transformers that only marks the tokens to train on.
        self.source = re.sub(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})", r"\1with", source)
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        variables = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in config.items()
            if name.endswith("_token") and value
        }
        variables |= {
            "raise_exception": _raise_template_error,
            "strftime_now": lambda f: f"{datetime.now():{f}}",
        }
        self._template = jinja.from_string(self.source, variables)
        self.supports_tools = "tools" in meta.find_undeclared_variables(jinja.parse(self.source))

        self._marker, spec = token_hex(16), json.loads((directory / "tokenizer.json").read_bytes())
        tokens = [token for token in spec["added_tokens"] if len(token["content"].strip()) > 1]
        for token in tokens:
            token["normalized"] = False
        pattern = "|".join(re.escape(token["content"]) for token in tokens) or "(?!)"
        self._control_token_start = re.compile(f"(?={pattern}).", re.DOTALL)
        delete_marker = {"type": "Replace", "pattern": {"String": self._marker}, "content": ""}
        normalizer = {"type": "Sequence", "normalizers": [*filter(None, [delete_marker, spec["normalizer"]])]}
        # The template adds the special tokens, so the post-processor would duplicate them.
        spec |= {"normalizer": normalizer, "post_processor": None, "truncation": None, "padding": None}
        tokenizer_path.write_text(json.dumps(spec))
        vocabulary = [entry if isinstance(entry, str) else entry[0] for entry in spec["model"]["vocab"]]
        self.max_token_length = max(map(len, vocabulary))

    def render(self, messages: list[Any], tools: list[Any], prefix: str) -> str:
        messages, tools, prefix = self._escape([messages, tools, prefix])
        try:
            text = self._template.render(messages=messages, tools=tools or None, add_generation_prompt=True)
            (text + prefix).encode()  # The tokenizer's error for a lone surrogate does not name the cause.
        except Exception as error:
            raise BadRequestError(f"Cannot apply the chat template to the messages: {error}") from error
        return f"{text}{prefix}"

    def _escape(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape(item) for item in value]
        is_text = isinstance(value, str)
        return self._control_token_start.sub(rf"\g<0>{self._marker}", value) if is_text else value
