"""A response cache in memory, and a fallback from a model that answers 503.

LangChain's cache does not apply to `astream`, so both caches return whole answers.
"""

import itertools

from .models import create_langchain_model, create_our_model, create_pydantic_ai_model
from .tasks import FAILING_MODEL, join_text


def generate_prompts(task):
    return itertools.repeat("Go") if task == "cache-hit" else map("Question {}".format, itertools.count())


def prepare_ours(task, base_url, _):
    from reactive_chat import cached, fallback
    from reactive_chat.operators import extract_text

    model, prompts = create_our_model(base_url), generate_prompts(task)
    if task == "fallback":
        # Without a cool-down, so that every run tries the failing model, as the peers do.
        model = fallback(create_our_model(base_url, FAILING_MODEL), model, cool_down=0)
        return lambda: join_text(model.stream("Go").pipe(extract_text()))
    model = cached(model)

    async def send_request():
        return (await model.acall(next(prompts))).text

    return send_request


def prepare_pydantic_ai(task, base_url, _):
    from pydantic_ai import Agent
    from pydantic_ai.models.fallback import FallbackModel

    failing = create_pydantic_ai_model(base_url, FAILING_MODEL)
    agent = Agent(FallbackModel(failing, create_pydantic_ai_model(base_url)))

    async def send_request():
        async with agent.run_stream("Go") as run:
            return await join_text(run.stream_text(delta=True, debounce_by=None))

    return send_request


def prepare_langchain(task, base_url, _):
    from langchain_core.caches import InMemoryCache

    if task == "fallback":
        failing = create_langchain_model(base_url, FAILING_MODEL)
        chain = failing.with_fallbacks([create_langchain_model(base_url)])
        return lambda: join_text(chunk.content async for chunk in chain.astream("Go"))
    model = create_langchain_model(base_url, cache=InMemoryCache(), streaming=True)
    prompts = generate_prompts(task)

    async def send_request():
        return (await model.ainvoke(next(prompts))).content

    return send_request


_CACHES = {"ours-async-for": prepare_ours, "langchain": prepare_langchain}
LIBRARIES = {
    "cache-hit": _CACHES,
    "cache-miss": _CACHES,
    "fallback": _CACHES | {"pydantic-ai": prepare_pydantic_ai},
}
