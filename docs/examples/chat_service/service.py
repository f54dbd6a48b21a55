"""An order support service for React's `useChat`. Any number of workers share one PostgreSQL database."""

import asyncio
import os
import secrets
from pathlib import Path
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Request
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.sessions import SessionMiddleware

from reactive_chat import ChatClient, ChatError, ToolProgress, chat_model, tool
from reactive_chat.advisors import budget, memory
from reactive_chat.runs import RunManager
from reactive_chat.stores import PostgresStore
from reactive_chat.web import (
    ai_sdk_response,
    ai_sdk_resume_response,
    handle_ai_sdk_error,
    load_ai_sdk_messages,
    parse_ai_sdk_request,
)


async def track_order(order_id: int):
    """Find where an order is."""
    for system in "warehouse", "carrier":
        yield ToolProgress(f"Asking the {system}")
        await asyncio.sleep(0.5)
    yield f"Order {order_id} arrives tomorrow."


@tool(needs_approval=True, must_finish=True)
def refund_order(order_id: int) -> str:
    """Refund an order."""
    return f"Order {order_id} was refunded."


store = PostgresStore(os.environ["DATABASE_URL"])
runs = RunManager(store)
client = ChatClient(
    chat_model(max_tokens=2000),
    system="You help customers with their orders.",
    tools=[track_order, refund_order],
    advisors=[memory(store), budget(tokens=100_000, per="user_id", period="day", store=store)],
)

app = FastAPI(exception_handlers={ChatError: handle_ai_sdk_error, HTTPException: handle_ai_sdk_error})
app.add_middleware(SessionMiddleware, secret_key=os.environ["SESSION_SECRET"], same_site="strict")
app.add_middleware(RequestBodyLimitMiddleware, max_body_size=5_000_000)


@app.post("/api/session", status_code=204)
def sign_in(request: Request):
    """Make each browser an anonymous user. Replace this with your login."""
    request.session.setdefault("user_id", secrets.token_hex())


def get_conversation_id(request: Request, chat_id: str) -> str:
    """The browser chooses `chat_id`, so it names a chat only among this user's."""
    if "user_id" not in request.session:
        raise HTTPException(401, "The session has expired. Reload the page.")
    return f"{request.session['user_id']}/{chat_id}"


ConversationId = Annotated[str, Depends(get_conversation_id)]


def get_run_id(conversation_id: ConversationId) -> str:
    if run := runs.get_run(conversation_id):
        return run.id
    raise HTTPException(404, "This chat has no run.")


@app.post("/api/chat")
async def start_run(request: Request):
    body = parse_ai_sdk_request(await request.body())
    conversation_id = get_conversation_id(request, body.chat_id)
    spec = client.prompt().context(conversation_id=conversation_id, user_id=request.session["user_id"])
    return ai_sdk_response(runs.attach(await body.astart(runs, spec)), request=body)


@app.get("/api/chat/{chat_id}/messages")
def get_messages(conversation_id: ConversationId):
    return load_ai_sdk_messages(store, conversation_id, runs)


@app.get("/api/chat/{chat_id}/stream")
def resume_run(conversation_id: ConversationId):
    return ai_sdk_resume_response(store, conversation_id, runs)


@app.post("/api/chat/{chat_id}/stop", status_code=204)
def stop_run(run_id: Annotated[str, Depends(get_run_id)]):
    runs.stop(run_id)


@app.post("/api/chat/{chat_id}/steer", status_code=204)
def steer_run(
    run_id: Annotated[str, Depends(get_run_id)], text: Annotated[str, Body(embed=True, pattern=r"\S")]
):
    runs.steer(run_id, text)


app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
