"""Masks a run for the file, and restores the secrets that the row's `redact` operators name literally."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain

import msgspec
from msgspec.structs import replace

from reactive_chat.domain.response import ChatResponse
from reactive_chat.execution.content_key import digest_parts
from reactive_chat.execution.replay import StoredRun, aggregate_requests, build_stored_run, group_by_request
from reactive_chat.operators._masked_calls import remove_marks
from reactive_chat.operators._redact import Redactor
from reactive_chat.operators._secrets import SecretMasker

_REFERENCE_BYTES = 8


class MaskedRun(StoredRun, frozen=True, omit_defaults=True):
    masks: frozenset[str] = frozenset()
    """The replacement of each downstream `redact` that masked a secret."""
    is_masked: bool = False
    secrets: tuple[tuple[str, str], ...] = ()
    """Each replacement in the JSON of `responses`, with a salted reference to the text that it replaced."""

    def __post_init__(self) -> None:
        if not self.responses:
            raise ValueError("A stored run must have a response")

    @property
    def is_exact(self) -> bool:
        return not (self.is_masked or self.masks)


def mask_run(
    run: MaskedRun, maskers: Sequence[SecretMasker], downstream: Sequence[SecretMasker], salt: bytes
) -> MaskedRun:
    """Apply `maskers`, the last one first. Those in `downstream` also mask the run in its stream."""
    if not maskers:
        return run
    # A raw event may hold fragments of a secret.
    original = responses = [replace(r, metadata=replace(r.metadata, raw=None)) for r in run.responses]
    applied = []
    for masker in reversed(maskers):
        masked = list(chain(*map(Redactor(masker).redact_chunks, group_by_request(responses))))
        if aggregate_requests(masked) != aggregate_requests(responses):
            responses = build_stored_run(list(map(_remove_marks, masked)), run.is_partial).responses
            applied.append(masker)
    if not applied:
        return replace(run, responses=responses)
    masks = run.masks | {masker.mask for masker in applied if masker in downstream}
    secrets = _find_secrets(original, responses, applied, salt) if run.is_exact else []
    return MaskedRun(responses, run.is_partial, masks, True, tuple(secrets))


def restore_run(run: MaskedRun, maskers: Sequence[SecretMasker], salt: bytes) -> MaskedRun:
    """Return the exact run if `maskers` have all of its secrets as literals, and otherwise `run`."""
    if not run.secrets:
        return run
    masks = {mask for mask, _ in run.secrets}
    texts = {_create_reference(text, salt): text for text in _list_candidates(masks, maskers)}
    pieces = _split_at_masks(run.responses, masks)
    with suppress(KeyError, ValueError):
        pieces[1::2] = [texts[reference] for _, reference in run.secrets]
        return MaskedRun(msgspec.json.decode("".join(pieces), type=list[ChatResponse]), run.is_partial)
    return run


def _find_secrets(
    original: list[ChatResponse], masked: list[ChatResponse], maskers: list[SecretMasker], salt: bytes
) -> list[tuple[str, str]]:
    """Align the two in JSON. The result is empty if they differ in more than literal secrets."""
    masks = {_escape(masker.mask): masker.mask for masker in maskers}
    if "" in masks:
        return []
    text, pieces = msgspec.json.encode(original).decode(), _split_at_masks(masked, masks.values())
    candidates = [c for c in _list_candidates(masks.values(), maskers) if c in text]
    secrets, position = [], len(pieces[0])
    for mask, following in zip(pieces[1::2], pieces[2::2], strict=True):
        secret = next((c for c in candidates if text.startswith(c + following, position)), None)
        if secret is None:
            return []
        secrets.append((masks[mask], _create_reference(secret, salt)))
        position += len(secret) + len(following)
    return secrets if text.startswith(pieces[0]) and position == len(text) else []


def _list_candidates(masks: Iterable[str], maskers: Sequence[SecretMasker]) -> list[str]:
    """In JSON, and the longest first. A replacement may also be part of the original text."""
    return sorted(map(_escape, chain(masks, *(masker.literals for masker in maskers))), key=len, reverse=True)


def _split_at_masks(responses: list[ChatResponse], masks: Iterable[str]) -> list[str]:
    pattern = "|".join([re.escape(_escape(mask)) for mask in sorted(masks, reverse=True)])
    return re.split(f"({pattern})", msgspec.json.encode(responses).decode())


def _escape(text: str) -> str:
    return msgspec.json.encode(text.encode(errors="replace").decode()).decode()[1:-1]


def _create_reference(text: str, salt: bytes) -> str:
    return digest_parts(salt, text)[:_REFERENCE_BYTES].hex()


def _remove_marks(chunk: ChatResponse) -> ChatResponse:
    """A replayed call gets its marks from the tool loop, as a live one does."""
    generations = [replace(g, output=remove_marks([g.output])[0]) for g in chunk.generations]
    return replace(chunk, generations=generations)
