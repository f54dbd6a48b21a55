"""A chat service in both protocols, whose model follows the commands in the last question."""

import asyncio
import json
import os

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException

import reactive_chat as rc
from reactive_chat import web
from reactive_chat.advisors import memory
from reactive_chat.runs import RunManager
from reactive_chat.stores import InProcessStore, SQLiteStore
from reactive_chat.testing import FakeChatModel

WAIT_SECONDS = 3600.0


def build_call(name, call_id="c1", **arguments):
    return rc.ToolCall(call_id, "function", name, json.dumps(arguments))


def build_reply(prompt):
    last = prompt.messages[-1]
    if last.role == "tool":
        return f"Result: {last.text}"
    citation = {"type": "web_search_result_location", "url": "https://example.com/sky", "title": "Sky"}
    return {
        "think": (
            rc.Reasoning("Hmm"),
            rc.Text("Blue", rc.ProviderState("anthropic", {"citations": [citation]})),
            rc.Media("image/png", b"png"),
            rc.Usage(3, 4),
        ),
        "search": (
            "Searching",
            rc.ToolCallDelta(0, "c1", "search", '{"topic":'),
            rc.ToolCallDelta(0, arguments=' "sky"}'),
        ),
        "refund": build_call("refund", order=7),
        "locate": build_call("locate"),
        "both": (build_call("refund", order=7), build_call("locate", "c2")),
        "wait": ("Partial", WAIT_SECONDS),
        "truncate": (rc.ToolCallDelta(0, "c1", "search", '{"to'), rc.FinishReason.LENGTH),
        "fail": ("Partial", rc.BadRequestError("secret")),
        "recover": ("Discarded", rc.OverloadedError("secret")),
    }.get(last.text, f"Echo: {last.text}")


def build_fallback_reply(prompt):
    return "Recovered" if prompt.messages[-1].text == "recover" else build_reply(prompt)


class Service:
    """Its tools return once `/release` has been requested for them."""

    def __init__(self, store=None, has_memory=True):
        self.store, self.refunds, permits = store or InProcessStore(), [], asyncio.Semaphore(0)
        self.runs, self.model = RunManager(self.store), FakeChatModel(build_reply)

        async def search(topic: str):
            yield rc.ToolProgress({"percent": 50})
            await permits.acquire()
            yield "found"

        @rc.tool(needs_approval=True)
        async def refund(order: int):
            self.refunds.append(order)
            yield rc.ToolProgress("refunding")
            await permits.acquire()
            yield "refunded"

        self.client = rc.ChatClient(
            rc.fallback(self.model, FakeChatModel(build_fallback_reply), recovery="restart"),
            tools=[search, refund, rc.ToolSpec("locate")],
            advisors=[memory(self.store)] if has_memory else [],
        )
        handlers = dict.fromkeys([rc.ChatError, HTTPException], web.handle_ai_sdk_error)
        app = self.app = FastAPI(exception_handlers=handlers)

        async def start_run(body, **options):
            spec = self.client.prompt().context(conversation_id=body.chat_id)
            return self.runs.attach(await body.astart(self.runs, spec, **options))

        @app.post("/ai")
        async def post_ai_sdk(request: Request):
            body = web.parse_ai_sdk_request(await request.body())
            return web.ai_sdk_response(await start_run(body), request=body)

        @app.post("/ag")
        async def post_ag_ui(request: Request):
            body = web.parse_ag_ui_request(await request.body())
            return web.ag_ui_response(await start_run(body, client_tools=True), request=body)

        @app.post("/release")
        async def release_tool():
            permits.release()

        def get_run_id(chat_id):
            return self.runs.get_run(chat_id).id

        arguments = {"store": self.store, "runs": self.runs}
        for path, function in {
            "/ai/{id}/messages": web.load_ai_sdk_messages,
            "/ai/{id}/stream": web.ai_sdk_resume_response,
            "/ag/{id}/messages": web.load_ag_ui_messages,
            "/ag/{id}/stream": web.ag_ui_resume_response,
        }.items():
            app.router.add_api_route(path, bind_conversation(function, arguments), methods=["GET", "POST"])
        app.get("/events/{id}")(lambda id: web.sse_response(self.runs.attach(get_run_id(id))))
        app.post("/stop/{id}")(lambda id: self.runs.stop(get_run_id(id)))
        app.post("/steer/{id}")(lambda id: self.runs.steer(get_run_id(id), "shorter"))


def bind_conversation(function, arguments):
    return lambda id: function(conversation_id=id, **arguments)


def create_app():
    return Service(SQLiteStore(os.environ["STORE_PATH"])).app
