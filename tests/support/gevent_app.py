"""A Flask application for gunicorn's gevent worker. Each route answers with the text that it was given."""

import asyncio
import queue
import threading
import time

import flask
import reactivex

from reactive_chat import ChatClient, Flux, batch, chat_model, rate_limited
from reactive_chat.advisors import memory
from reactive_chat.stores import SQLiteStore

app = flask.Flask(__name__)
model = chat_model(retries=0)
client = ChatClient(model)
store = SQLiteStore("memory.db")
memory_client = ChatClient(rate_limited(model, concurrency=3), advisors=[memory(store)])


@app.get("/call/<text>")
def call_model(text):
    return model.call(text).text


@app.get("/for/<text>")
def stream_text(text):
    return iter(client.prompt(text).stream().content())


@app.get("/subscribe/<text>")
def subscribe_to_text(text):
    def on_next(delta):
        time.sleep(0.002)  # Switches to another greenlet.
        deltas.append(delta)

    deltas, results = [], queue.Queue()
    client.prompt(text).stream().content().subscribe(on_next, results.put, lambda: results.put(None))
    return results.get() or "".join(deltas)


@app.get("/operators/<text>")
def run_blocking_operators(text):
    source = Flux.wrap(reactivex.of(*text)).map(lambda letter: time.sleep(0.002) or letter)
    return "".join(source.flat_map(reactivex.just))


@app.get("/tool/<text>")
def call_with_tool(text):
    def echo(text: str) -> str:
        return model.call(text).text

    return client.prompt(text).tools(echo).call().content()


@app.get("/async-tool/<text>")
def call_with_async_tool(text):
    async def echo(text: str) -> str:
        task = asyncio.current_task()
        time.sleep(0.002)  # Switches to another greenlet in the middle of a task.
        assert asyncio.current_task() is task
        return (await model.acall(model.call(text).text)).text

    return client.prompt(text).tools(echo).call().content()


@app.get("/asyncio/<text>")
def call_on_own_loop(text):
    return asyncio.run(model.acall(text)).text


@app.get("/memory/<text>")
def call_with_memory(text):
    for _ in range(2):
        memory_client.prompt(text).context(conversation_id=text).call()
    [stored_text] = {message.text for message in store.messages(text)}
    assert len(store.messages(text)) == 4
    return stored_text


@app.get("/batch/<text>")
def run_batch(text):
    rows = batch((letter for letter in text), lambda letter: client.prompt(letter).stream().content())
    return "".join(row.value for row in rows)


@app.get("/thread")
def describe_thread():
    return {"is_patched": "gevent" in threading.Lock.__module__}
