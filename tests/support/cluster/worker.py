"""A web worker that starts, serves and stops runs, and stores their turns."""

import logging
import socket
import sys
import time

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from reactive_chat import ChatClient, chat_model, stores
from reactive_chat.advisors import memory
from reactive_chat.runs import RunManager
from reactive_chat.web import sse_response


def create_app(provider_url, store_url, lease_timeout):
    store = (stores.RedisStore if store_url.startswith("redis") else stores.PostgresStore)(store_url)
    runs = RunManager(store, lease_timeout=lease_timeout)
    client = ChatClient(chat_model("openai:m", base_url=provider_url, api_key="k"), advisors=[memory(store)])

    def create_stream(request):
        question = request.query_params["question"]
        return client.prompt(question).context(conversation_id=question.split()[0]).stream().chat_response()

    async def start_run(request):
        return JSONResponse(await runs.astart(create_stream(request)))

    async def attach_run(request):
        return sse_response(runs.attach(request.path_params["run_id"]))

    async def stop_run(request):
        await runs.astop(request.path_params["run_id"])
        return JSONResponse(None)

    async def stream_directly(request):
        return sse_response(create_stream(request))

    def get_answers(request):
        messages = store.messages(request.path_params["conversation_id"])
        return JSONResponse([message.text for message in messages if message.role == "assistant"])

    return Starlette(
        routes=[
            Route("/runs", start_run, methods=["POST"]),
            Route("/runs/{run_id}", attach_run),
            Route("/runs/{run_id}", stop_run, methods=["DELETE"]),
            Route("/direct", stream_directly),
            Route("/answers/{conversation_id}", get_answers),
            Route("/cpu", lambda _: JSONResponse(time.process_time())),
        ]
    )


if __name__ == "__main__":
    descriptor, provider_url, store_url, lease_timeout = sys.argv[1:]
    # Each run of a killed worker is logged as a failed response.
    logging.getLogger("reactive_chat").addFilter(lambda record: "lease" not in record.getMessage())
    app = create_app(provider_url, store_url, float(lease_timeout))
    config = uvicorn.Config(app, log_level="warning", lifespan="off", backlog=4096, timeout_keep_alive=600)
    uvicorn.Server(config).run([socket.socket(fileno=int(descriptor))])
