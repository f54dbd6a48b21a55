"""Each library's implementation of each task. All stream, on aiohttp, and import only when they are prepared.

Each emits partial output at its default rate: LangChain at every chunk, pydantic-ai ten times a second,
and ours whenever a long text has grown by an eighth. Only pydantic-ai validates the partials as well.
"""

from collections import defaultdict
from functools import partial

from ..clients import ASYNC, Client
from . import front_ends, resilience
from .models import create_langchain_model, create_our_model, create_pydantic_ai_model
from .tasks import (
    TOKEN_LIMIT,
    create_catalog_type,
    get_last_partial,
    get_stock,
    join_text,
    prepare_conversations,
)


def prepare_ours(task, base_url, _):
    from reactive_chat import ChatClient, advisors

    client = partial(ChatClient, create_our_model(base_url))
    if task == "tools":
        agent = client(tools=[get_stock])
        return lambda: join_text(agent.prompt("Go").stream().content())
    if task == "partials":
        agent, catalog_type = client(), create_catalog_type()
        return lambda: get_last_partial(agent.prompt("Go").output(catalog_type).stream().partials())

    def prepare_advised(tracer_provider, meter_provider):
        telemetry = advisors.telemetry(tracer_provider=tracer_provider, meter_provider=meter_provider)
        budget = advisors.budget(tokens=TOKEN_LIMIT, per="user")
        agent = client(advisors=[telemetry, advisors.memory(), budget])

        def send_turn(conversation_id, text):
            return join_text(
                agent.prompt(text).context(conversation_id=conversation_id, user="ann").stream().content()
            )

        return send_turn, lambda: budget.spent(user="ann").tokens

    return prepare_conversations(prepare_advised)


def prepare_pydantic_ai(task, base_url, _):
    """Its memory is a list of messages that the caller keeps, and its budget a limit on a shared usage."""
    from pydantic_ai import Agent, NativeOutput, RunUsage, UsageLimits
    from pydantic_ai.models.instrumented import InstrumentationSettings

    model = create_pydantic_ai_model(base_url)

    async def stream_text(agent, text, history, **options):
        async with agent.run_stream(text, message_history=history, **options) as run:
            answer = await join_text(run.stream_text(delta=True, debounce_by=None))
        history += run.new_messages()
        return answer

    async def stream_partials(agent):
        # By default it parses at most ten times a second, which is its cheapest mode.
        async with agent.run_stream("Go") as run:
            return await get_last_partial(run.stream_output())

    def prepare_advised(tracer_provider, meter_provider):
        agent, histories, usage = Agent(model), defaultdict(list), RunUsage()
        agent.instrument = InstrumentationSettings(
            tracer_provider=tracer_provider, meter_provider=meter_provider, include_content=False
        )
        limits = UsageLimits(request_limit=None, total_tokens_limit=TOKEN_LIMIT)

        def send_turn(conversation_id, text):
            return stream_text(agent, text, histories[conversation_id], usage=usage, usage_limits=limits)

        return send_turn, lambda: usage.total_tokens

    if task == "tools":
        agent = Agent(model, tools=[get_stock])
        return lambda: stream_text(agent, "Go", [])
    if task == "partials":
        return partial(stream_partials, Agent(model, output_type=NativeOutput(create_catalog_type())))
    return prepare_conversations(prepare_advised)


def prepare_langchain(task, base_url, _):
    """Its memory is a checkpointer. A custom middleware implements the token limit and telemetry."""
    from langchain.agents import create_agent
    from langchain.agents.middleware import wrap_model_call
    from langchain_core.output_parsers import JsonOutputParser
    from langgraph.checkpoint.memory import InMemorySaver

    model = create_langchain_model(base_url)

    async def stream_text(agent, text, config=None):
        stream = agent.astream({"messages": [("user", text)]}, config, stream_mode="messages")
        return "".join([message.content async for message, _ in stream if message.type != "tool"])

    async def stream_partials(chain, catalog_type):
        text = await get_last_partial(chain.astream("Go"))
        catalog_type.model_validate_json(text)  # As the others do.
        return text

    def prepare_advised(tracer_provider, meter_provider):
        tracer, spent_tokens = tracer_provider.get_tracer("benchmark"), 0
        tokens = meter_provider.get_meter("benchmark").create_histogram(
            "gen_ai.client.token.usage", "{token}"
        )

        @wrap_model_call
        async def meter_model_call(request, handler):
            nonlocal spent_tokens
            if spent_tokens > TOKEN_LIMIT:
                raise RuntimeError("over budget")
            with tracer.start_as_current_span("chat") as span:
                response = await handler(request)
                usage = response.result[-1].usage_metadata
                span.set_attribute("gen_ai.usage.output_tokens", usage["output_tokens"])
            spent_tokens += usage["total_tokens"]
            tokens.record(usage["total_tokens"])
            return response

        agent = create_agent(model, middleware=[meter_model_call], checkpointer=InMemorySaver())

        def send_turn(conversation_id, text):
            return stream_text(agent, text, {"configurable": {"thread_id": conversation_id}})

        return send_turn, lambda: spent_tokens

    if task == "tools":
        return partial(stream_text, create_agent(model, [get_stock]), "Go")
    if task == "partials":
        # Its agents return only the complete object, so this parser streams the partial ones.
        return partial(stream_partials, model | JsonOutputParser(), create_catalog_type())
    return prepare_conversations(prepare_advised)


def get_task_clients(task):
    libraries = {
        "ours-async-for": prepare_ours,
        "pydantic-ai": prepare_pydantic_ai,
        "langchain": prepare_langchain,
    }
    libraries = front_ends.LIBRARIES.get(task) or resilience.LIBRARIES.get(task) or libraries
    return {name: Client(name, ASYNC, partial(prepare, task)) for name, prepare in libraries.items()}
