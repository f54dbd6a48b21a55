"""`python -m reactive_chat` is the `reactive-chat` command."""

from reactive_chat.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
