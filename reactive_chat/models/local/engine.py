"""Generation with mistral.rs. Only a worker process imports this module."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

import mistralrs

from reactive_chat.domain.errors import BadRequestError, ConfigurationError, ContextTooLongError, ServerError
from reactive_chat.models.local.template import ChatTemplate, read_json

DEFAULT_MAX_TOKENS = 1024
# The engine reports token ids only for the most likely tokens.
_RAW_CANDIDATE_COUNT = 1000


class Engine:
    def __init__(self, directory: str) -> None:
        self._defaults = read_json(Path(directory, "generation_config.json"))
        self._lock, self._sampling_lock, self._has_sampled = Lock(), Lock(), False
        with TemporaryDirectory() as temporary:
            tokenizer, template = Path(temporary, "tokenizer.json"), Path(temporary, "template.jinja")
            self.template = ChatTemplate(Path(directory), tokenizer)
            # Prompts arrive rendered. The engine detects the tool and reasoning formats in the comment.
            comment = self.template.source.replace("#}", "")
            template.write_text("{{ messages[0].content }}{# " + comment + " #}", "utf-8")
            api: Any = mistralrs  # Its stub differs from the module.
            # On a CPU, float32 is faster than either 16-bit type.
            model = api.Which.Plain(directory, tokenizer_json=str(tokenizer), dtype=api.ModelDType.F32)
            self._runner = api.Runner(model, token_source="none", jinja_explicit=str(template))
        self._context_length: int = self._runner.max_sequence_length()

    def generate(self, request: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield the usage of the prompt, and then an event for each token or parsed delta."""
        prompt = self.template.render(request["messages"], request["tools"], request["prefix"])
        options, prompt_tokens, token_count = request["options"], self._count_tokens(prompt), 0
        settings = self._resolve_sampling(options)
        yield {"usage": (prompt_tokens, 0)}
        if settings["temperature"]:
            self._advance_random_generator()
        if request["grammar"]:
            settings |= {"grammar": request["grammar"], "grammar_type": "lark"}
        elif request["tools"]:
            settings["tool_schemas"] = [json.dumps(tool) for tool in request["tools"]]
        limit = min(options.get("max_tokens", DEFAULT_MAX_TOKENS), self._context_length - prompt_tokens)
        candidate_count = _RAW_CANDIDATE_COUNT if request["raw"] else 1
        # With `logprobs`, each token has its own choice, which makes the count exact at any time.
        for chunk in self._stream(
            prompt, max_tokens=limit, logprobs=True, top_logprobs=candidate_count, **settings
        ):
            for choice in chunk.choices:
                delta, token = choice.delta, choice.logprobs
                text, token_count = delta.content or "", token_count + bool(token)
                if request["prefix"] and token and token_count == 1 and delta.content is not None:
                    first_text = bytes(token.bytes).decode(errors="replace")  # The engine strips it.
                    text = first_text.removesuffix(first_text.lstrip()) + text.lstrip()
                yield {
                    "usage": (prompt_tokens, chunk.usage.completion_tokens if chunk.usage else token_count),
                    "text": text,
                    "reasoning": delta.reasoning_content,
                    "calls": [
                        (call.function.name, call.function.arguments) for call in delta.tool_calls or ()
                    ],
                    "raw": request["raw"] and token and {"token_id": _find_token_id(token), "text": text},
                    "finish_reason": choice.finish_reason,
                }

    def _advance_random_generator(self) -> None:
        """Its seed is constant, so discard a random number of values before any request samples."""
        with self._sampling_lock:
            if not self._has_sampled:
                list(self._stream(".", max_tokens=1, n_choices=random.randint(1, 32), temperature=1, top_k=0))
                self._has_sampled = True

    def _stream(self, prompt: str, **settings: Any) -> Iterator[Any]:
        request = mistralrs.ChatCompletionRequest(prompt, "default", stream=True, **settings)
        try:
            with self._lock:  # A `Runner` refuses concurrent calls.
                chunks = self._runner.send_chat_completion_request(request)
            yield from chunks
        except ValueError as error:
            if "Received none" in str(error):  # The engine's thread panicked.
                raise
            error_class = BadRequestError if "Invalid grammar" in str(error) else ServerError
            reason = str(error).partition("<state>")[0]  # The rest is a dump of the grammar's parser.
            raise error_class(f"The model failed: {reason}") from error

    def _count_tokens(self, prompt: str) -> int:
        size = f"{len(prompt)} characters"
        if len(prompt) <= self._context_length * self.template.max_token_length:
            with self._lock:
                token_count = len(self._runner.tokenize_text(prompt, False, None))
            if token_count < self._context_length:
                return token_count
            size = f"{token_count} tokens"
        raise ContextTooLongError(f"The prompt has {size}; the context size is {self._context_length} tokens")

    def _resolve_sampling(self, options: dict[str, Any]) -> dict[str, Any]:
        settings = {"temperature": 1, "top_p": 1, "top_k": 0, "repetition_penalty": 1}
        uses_sampling = self._defaults.get("do_sample") or options.keys() & settings.keys()
        for source in self._defaults, options:
            settings |= {name: source[name] for name in settings if source.get(name) is not None}
        if not (uses_sampling and settings["top_p"]) or settings["top_k"] == 1:
            settings["temperature"] = 0
        if settings["temperature"] and "seed" in options:
            raise ConfigurationError(
                "Option 'seed' is not supported by a local model that samples. "
                "Remove it, or set temperature=0 for reproducible output"
            )
        return settings | {"top_k": min(settings["top_k"], 2**31), "min_p": 0}


def _find_token_id(token: Any) -> int | None:
    key = token.logprob, token.token
    return next((top.token for top in token.top_logprobs if (top.logprob, top.bytes) == key), None)
