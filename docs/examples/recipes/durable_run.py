from typing import Annotated

from fastapi import Body, FastAPI

from reactive_chat import ChatClient, ChatError, chat_model
from reactive_chat.runs import RunManager
from reactive_chat.web import handle_error, sse_response

app = FastAPI(exception_handlers={ChatError: handle_error})
client = ChatClient(chat_model(max_tokens=2000))
runs = RunManager()


@app.post("/runs")
async def start_run(question: Annotated[str, Body(embed=True)]):
    return {"id": await runs.astart(client.prompt(question).stream().chat_response())}


@app.get("/runs/{run_id}")
async def stream_run(run_id: str):
    return sse_response(runs.attach(run_id))


@app.post("/runs/{run_id}/stop", status_code=204)
async def stop_run(run_id: str):
    await runs.astop(run_id)
