"""A chat app on localhost. It uses the local model, unless REACTIVE_CHAT_MODEL names another.

pip install ".[local,web]" markdown-it-py platformdirs uvicorn
python docs/examples/chat_app/app.py
"""

import argparse
import asyncio
import secrets
from pathlib import Path

import uvicorn
from platformdirs import user_data_path
from rendering import render_run, render_turn
from security import SECURITY_MIDDLEWARE
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from reactive_chat import AssistantMessage, ChatClient, ChatError, Flux, chat_model
from reactive_chat.advisors import memory
from reactive_chat.runs import RunConflictError, RunEndedError, RunManager
from reactive_chat.stores import SQLiteStore, TurnStatus
from reactive_chat.web import sse_response

COOKIE_NAME = "reactive_chat_conversation"
COOKIE_LIFETIME_SECONDS = 365 * 24 * 3600
MAX_MESSAGE_BYTES = 100_000
DEFAULT_DATABASE_PATH = user_data_path("reactive_chat") / "chat_app.db"


class ChatApp:
    """The request handlers. A conversation's id is a browser's cookie, and is also the key of its runs."""

    def __init__(self, model, store):
        self.store, self.runs = store, RunManager(store, lease_timeout=10)
        self.client = ChatClient(model, advisors=[memory(store, max_tokens=4000)])
        self.is_model_loading = model.provider == "local"
        self.history_lock = asyncio.Lock()  # A failed run is stored once, and not again during its retry.

    async def get_conversation(self, request):
        """Return the latest run and the turns before it. The page calls this first, so it sets the cookie."""
        conversation_id = request.cookies.get(COOKIE_NAME) or secrets.token_urlsafe()
        async with self.history_lock:
            await asyncio.to_thread(self.store_failed_run, conversation_id)
        run = await self.runs.aget_run(conversation_id)
        turns = await asyncio.to_thread(self.store.turns, conversation_id, before_run=run and run.id)
        body = {
            "turns": await asyncio.to_thread(list, map(render_turn, turns)),
            "run": run and {"id": run.id, "status": run.status, "question": run.metadata},
            "is_model_loading": self.is_model_loading,
        }
        return set_cookie(JSONResponse(body, headers={"cache-control": "no-store"}), conversation_id)

    def delete_conversation(self, request):
        self.stop_run(request)
        self.store.clear(get_conversation_id(request))
        return set_cookie(Response(status_code=204), secrets.token_urlsafe())

    async def send_message(self, request):
        """Start a run, or steer the one that is running. A resent message has no effect."""
        conversation_id, text = get_conversation_id(request), await read_message(request)
        message_id = request.headers.get("idempotency-key")
        spec = self.client.prompt(text).context(conversation_id=conversation_id)
        chunks = spec.stream().chat_response().do_action(self.detect_model_loaded)
        while True:
            try:
                async with self.history_lock:
                    await asyncio.to_thread(self.store_failed_run, conversation_id)
                    if failed_run_id := request.query_params.get("retries"):
                        await asyncio.to_thread(self.drop_turn, conversation_id, failed_run_id)
                    await self.runs.astart(
                        chunks, key=conversation_id, idempotency_key=message_id, metadata=text
                    )
            except RunConflictError as conflict:
                try:
                    await self.runs.asteer(conflict.run_id, text, idempotency_key=message_id)
                except RunEndedError:
                    continue
            return Response(status_code=204)

    def stream_run(self, request):
        run = self.runs.get_run(get_conversation_id(request))
        if not run or run.id != request.path_params["run_id"]:
            raise HTTPException(404)
        updates = Flux.from_async_iterable(render_run(self.runs.attach(run.id)))
        return sse_response(updates, first_chunk_wait=0)

    def stop_run(self, request):
        if run := self.runs.get_run(get_conversation_id(request)):
            self.runs.stop(run.id)
        return Response(status_code=204)

    def store_failed_run(self, conversation_id):
        """Memory usually stores nothing of a failed run, so its turn would vanish at the next question."""
        run = self.runs.get_run(conversation_id)
        if (
            run
            and run.status == "failed"
            and all(t.run_id != run.id for t in self.store.turns(conversation_id))
        ):
            text = "".join(event.chunk.text for event in self.runs.attach(run.id).catch(Flux.just()))
            messages = [run.metadata, AssistantMessage(text)] if text else [run.metadata]
            self.store.add_turn(conversation_id, messages, status=TurnStatus.FAILED, run_id=run.id)

    def drop_turn(self, conversation_id, run_id):
        """Delete the turn of a failed run, whose messages a retry sends again."""
        if any(turn.run_id == run_id for turn in self.store.turns(conversation_id)[-1:]):
            self.store.drop_last_turn(conversation_id)

    def detect_model_loaded(self, chunk):
        if chunk.text:
            self.is_model_loading = False


def get_conversation_id(request):
    if not (conversation_id := request.cookies.get(COOKIE_NAME)):
        raise HTTPException(403, "The conversation's cookie is missing. Reload the page.")
    return conversation_id


def set_cookie(response, conversation_id):
    response.set_cookie(
        COOKIE_NAME, conversation_id, COOKIE_LIFETIME_SECONDS, httponly=True, samesite="strict"
    )
    return response


async def read_message(request):
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_MESSAGE_BYTES:
            raise HTTPException(413, f"A message can have at most {MAX_MESSAGE_BYTES:,} bytes.")
    text = body.decode(errors="replace")
    if not text.strip():
        raise HTTPException(400, "The message is empty.")
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--database", type=Path, default=DEFAULT_DATABASE_PATH, help="default: %(default)s")
    arguments = parser.parse_args()
    try:
        arguments.database.parent.mkdir(parents=True, exist_ok=True)
        chat = ChatApp(chat_model(), SQLiteStore(arguments.database))
    except (ChatError, OSError) as error:
        parser.exit(1, f"{error}\n")
    routes = [
        Route("/conversation", chat.get_conversation, methods=["GET"]),
        Route("/conversation", chat.delete_conversation, methods=["DELETE"]),
        Route("/messages", chat.send_message, methods=["POST"]),
        Route("/runs/{run_id}", chat.stream_run),
        Route("/stop", chat.stop_run, methods=["POST"]),
        Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True)),
    ]
    app = Starlette(routes=routes, middleware=SECURITY_MIDDLEWARE)
    uvicorn.run(
        app, host="127.0.0.1", port=arguments.port, lifespan="off", ws="none", timeout_graceful_shutdown=1
    )


if __name__ == "__main__":
    main()
