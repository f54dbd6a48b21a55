"""Resolves a Hugging Face name or a directory to a loaded model, and downloads it if necessary."""

import asyncio
import os
import sys
import warnings
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from typing import Any

from reactive_chat._internal.extras import check_extra, import_extra
from reactive_chat.domain.errors import ChatConnectionError, ChatError, ConfigurationError
from reactive_chat.flux.runtime.thread_pool import thread_pool
from reactive_chat.models.local.process import WorkerProcess, get_worker

_CONFIG_SUFFIXES = (".json", ".jinja")
_cache_directories: dict[str, str] = {}
# Keyed by process id too: a forked child has no thread to finish its parent's download.
_downloads: dict[tuple[int, str], Future[None]] = {}


@cache
def check_dependencies() -> None:
    """Raise `MissingExtraError` if the `local` extra is not installed."""
    for module in "mistralrs", "huggingface_hub", "jinja2":
        check_extra(module, "local")


async def load_model(name: str) -> WorkerProcess:
    """Load `name`, and download it only if it cannot be loaded from the cache."""
    check_dependencies()
    directory = os.path.expanduser(name)
    if os.path.isdir(directory):
        if not os.path.isfile(os.path.join(directory, "config.json")):
            raise ConfigurationError(f"The directory {name!r} is not a model: it has no config.json")
        return await get_worker(os.path.realpath(directory))
    if os.path.exists(directory) or os.path.isabs(directory) or name.startswith(".") or name.count("/") > 1:
        raise ConfigurationError(f"There is no model directory at {name!r}")
    if name not in _cache_directories:
        await asyncio.wrap_future(thread_pool.submit(_search_cache, name))
    cache_error = ""
    try:
        if name in _cache_directories:
            return await get_worker(_cache_directories[name])
    except ConfigurationError as error:
        cache_error = f"{str(error).rstrip('.')}. That is the cached copy"
    key = os.getpid(), name
    if key not in _downloads or _downloads[key].done():
        _downloads[key] = thread_pool.submit(_download_model, name, cache_error)
    await asyncio.shield(asyncio.wrap_future(_downloads[key]))
    return await get_worker(_cache_directories[name])


@cache
def _import_hub() -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")  # From tqdm, in a notebook.
        import_extra("tqdm.auto", "local")
    return import_extra("huggingface_hub", "local")


def _search_cache(name: str) -> None:
    with suppress(ValueError):  # The download reports an invalid name.
        if isinstance(path := _import_hub().try_to_load_from_cache(name, "config.json"), str):
            _cache_directories[name] = os.path.dirname(path)


def _download_model(name: str, cache_error: str) -> None:
    """Download file by file, because the threads of `snapshot_download` delay exit after Ctrl-C."""
    hub, bar_class = _import_hub(), None
    if "ipykernel" in sys.modules:
        # The default bar needs a terminal or widgets, and a notebook shows stderr as an error.
        bar_class = partial(hub.utils.tqdm, file=sys.stdout, delay=0.5)
    try:
        files = [file for file in hub.list_repo_files(name) if "/" not in file]
        weights = [file for file in files if file.startswith("model") and file.endswith(".safetensors")]
        if not weights:
            raise ConfigurationError(f"{name!r} has no safetensors weights")
        for file in [file for file in files if file.endswith(_CONFIG_SUFFIXES)] + weights:
            path = hub.hf_hub_download(name, file, tqdm_class=bar_class)
        _cache_directories[name] = os.path.dirname(path)
    except ChatError:
        raise
    except (hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError) as error:
        message = (
            f"{name!r} is neither a directory nor a Hugging Face model that you have access to. "
            "Check the name, or set HF_TOKEN for a private or gated model"
        )
        raise ConfigurationError(f"{cache_error}. {message}" if cache_error else message) from error
    except Exception as error:
        state = cache_error or f"{name!r} is not a directory or a cached chat model"
        reason = " ".join(str(error).split()) or type(error).__name__
        # huggingface_hub has already retried.
        raise ChatConnectionError(f"{state}, and its download failed: {reason}", retryable=False) from error
