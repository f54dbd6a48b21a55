"""Parses the arguments of the `reactive-chat` command, and runs it."""

import os
import sys
from argparse import ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path

from reactive_chat import advisors, stores
from reactive_chat._internal.extras import MissingExtraError
from reactive_chat.cli.console import Console
from reactive_chat.cli.conversation import Conversation
from reactive_chat.cli.prompt_input import read_prompt, validate_text
from reactive_chat.client import ChatClient
from reactive_chat.domain.errors import ChatError
from reactive_chat.models.registry import DEFAULT_LOCAL_MODEL, MODEL_VARIABLE, chat_model

# Shells report termination by a signal as 128 plus its number.
EXIT_FAILURE, EXIT_USAGE, EXIT_SIGINT, EXIT_SIGPIPE = 1, 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with `argv`, which defaults to `sys.argv[1:]`, and return the exit code."""
    console = Console()
    try:
        return _run_and_report_errors(argv, console)
    except KeyboardInterrupt:
        return EXIT_SIGINT
    except BrokenPipeError:
        return EXIT_SIGPIPE
    finally:
        console.close()


def _run_and_report_errors(argv: Sequence[str] | None, console: Console) -> int:
    try:
        _dispatch_command(_build_parser().parse_intermixed_args(argv), console)
    except BrokenPipeError:
        raise
    except ArgumentError as error:
        console.write_error(f"{error}. See reactive-chat --help")
        return EXIT_USAGE
    except MissingExtraError as error:
        console.write_error(f"{error.message} (or choose another model: --model openai:gpt-4o-mini)")
        return EXIT_FAILURE
    except (ChatError, OSError) as error:
        console.write_error(str(error))
        return EXIT_FAILURE
    return 0


def _dispatch_command(arguments: Namespace, console: Console) -> None:
    if not arguments.list and arguments.forget is None:
        return _run_chat(arguments, console)
    if arguments.prompt:
        raise ArgumentError(None, "PROMPT cannot be combined with --list or --forget")
    store = _open_history_store()
    if arguments.list:
        return console.write("".join(f"{name}\n" for name in store.conversations()))
    if arguments.forget not in store.conversations():
        raise ChatError(f"Conversation {arguments.forget!r} not found. See reactive-chat --list")
    return store.clear(arguments.forget)


def _run_chat(arguments: Namespace, console: Console) -> None:
    system = validate_text(arguments.system, "--system")
    is_interactive = not arguments.prompt and sys.stdin is not None and sys.stdin.isatty()
    prompt = None if is_interactive else read_prompt(" ".join(arguments.prompt))
    model_name = arguments.model or os.environ.get(MODEL_VARIABLE)
    model = chat_model(validate_text(model_name or "local:", "The model name"))
    if not model_name:
        _check_default_model(console)
    request = ChatClient(model, system=system).prompt()
    if arguments.conversation or is_interactive:
        memory = advisors.memory(_open_history_store() if arguments.conversation else None)
        request = request.advisors(memory).context(conversation_id=arguments.conversation or "unsaved")
    conversation = Conversation(request, console, as_json=arguments.json)
    if prompt is None:
        conversation.run_interactive()
    else:
        conversation.send_prompt(prompt)


def _check_default_model(console: Console) -> None:
    # The model loads lazily. Report a missing dependency before the user types a prompt.
    from reactive_chat.models.local.loading import check_dependencies

    check_dependencies()
    notice = f"Using local:{DEFAULT_LOCAL_MODEL}, which is downloaded on first use."
    console.write_status(f"{notice} Choose another model with --model or {MODEL_VARIABLE}.")


def _open_history_store() -> stores.SQLiteStore:
    """Open the store in the user's data directory, with owner-only permissions."""
    candidates = (Path(os.environ.get(variable, "")) for variable in ("XDG_DATA_HOME", "LOCALAPPDATA"))
    data_home = next(filter(Path.is_absolute, candidates), None) or Path.home() / ".local/share"
    directory = data_home / "reactive-chat"
    directory.mkdir(0o700, parents=True, exist_ok=True)
    return stores.SQLiteStore(directory / "conversations.db")


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="reactive-chat",
        usage="%(prog)s [--model SPEC] [--system TEXT] [--json] [--conversation NAME] [PROMPT]\n"
        "       %(prog)s --list | --forget NAME",
        description="Stream a model's answer to stdout. The finish reason and usage go to stderr.",
        epilog="URLs and API keys come from the environment, such as OPENAI_BASE_URL and OPENAI_API_KEY.",
        exit_on_error=False,
    )
    prompt_help = "piped input is appended; with neither, a terminal starts an interactive session"
    parser.add_argument("prompt", nargs="*", metavar="PROMPT", help=prompt_help)
    model_help = f"provider:model (default: ${MODEL_VARIABLE}, or local:{DEFAULT_LOCAL_MODEL})"
    parser.add_argument("--model", metavar="SPEC", help=model_help)
    parser.add_argument("--system", metavar="TEXT", default="", help="the system prompt")
    parser.add_argument("--json", action="store_true", help="print the response as one line of JSON")
    history = parser.add_mutually_exclusive_group()
    history.add_argument("--conversation", metavar="NAME", type=_validate_name, help="save or resume NAME")
    history.add_argument("--list", action="store_true", help="list the saved conversations")
    history.add_argument("--forget", metavar="NAME", type=_validate_name, help="delete a saved conversation")
    return parser


def _validate_name(text: str) -> str:
    if not (text.strip() and text.isprintable()):
        raise ArgumentTypeError(f"NAME must be non-empty printable text, got {text!r}")
    return text
