"""An application for real uvicorn processes. Its state is in files under OUTPUT_DIRECTORY."""

import asyncio
import os
import signal
import time
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI

from reactive_chat import ChatClient, chat_model, tool
from reactive_chat.advisors import budget, memory
from reactive_chat.flux.runtime import server_shutdown
from reactive_chat.stores import SQLiteStore
from reactive_chat.web import sse_response

DIRECTORY = Path(os.environ["OUTPUT_DIRECTORY"])


class SlowStore(SQLiteStore):
    def append_record(self, conversation, record):
        time.sleep(0.2)
        super().append_record(conversation, record)


def log_step(name):
    with open(DIRECTORY / "steps", "a") as steps:
        steps.write(f"{name}\n")


@tool(must_finish=True)
async def transfer_money() -> str:
    log_step("debit")
    while not (DIRECTORY / "bank_is_ready").exists():
        await asyncio.sleep(0.01)
    log_step("credit")
    return "transferred"


def look_up_balance() -> str:
    return "100"


@asynccontextmanager
async def run_lifespan(_):
    # As an application does that reports itself unready. It hides the server from the signal's handler.
    handle_signal = signal.getsignal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, lambda *arguments: handle_signal(*arguments))
    yield
    log_step("lifespan ended")


server_shutdown.DEFAULT_GRACE_SECONDS = float(os.environ["DEFAULT_GRACE_SECONDS"])
store = SlowStore(DIRECTORY / "store.db")
model = chat_model("openai:m", base_url=os.environ["MODEL_URL"], api_key="key")
advisors = [memory(store), budget(tokens=10**7, store=store)]
client = ChatClient(model, tools=[transfer_money, look_up_balance], advisors=advisors)
app = FastAPI(lifespan=run_lifespan)
subscriptions = []


def create_request(conversation_id):
    return client.prompt("Question").context(conversation_id=conversation_id)


@app.get("/sse/{conversation_id}")
async def stream_answer(conversation_id: str):
    return sse_response(create_request(conversation_id).stream().chat_response(), first_chunk_wait=100)


@app.get("/acall/{conversation_id}")
async def await_answer(conversation_id: str):
    return (await create_request(conversation_id).acall()).content()


@app.get("/call/{conversation_id}")
def block_for_answer(conversation_id: str):
    return create_request(conversation_id).call().content()


@app.get("/subscribe/{conversation_id}")
async def start_answer(conversation_id: str):
    subscriptions.append(create_request(conversation_id).stream().content().subscribe())
