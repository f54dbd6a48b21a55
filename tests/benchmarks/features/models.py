"""Each library's model, on aiohttp and without retries."""

from ..protocols.openai import _create_unlimited_client, _get_client_settings, create_aiohttp_sdk_client

MODEL = "gpt-4o-mini"


def create_our_model(base_url, name=MODEL):
    from reactive_chat import chat_model

    return chat_model(f"openai:{name}", base_url=base_url, api_key="k", retries=0)


def create_pydantic_ai_model(base_url, name=MODEL):
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    client = create_aiohttp_sdk_client(base_url).with_options(max_retries=0)
    return OpenAIChatModel(name, provider=OpenAIProvider(openai_client=client))


def create_langchain_model(base_url, name=MODEL, **options):
    from langchain_openai import ChatOpenAI
    from openai import DefaultAioHttpClient

    options |= _get_client_settings(base_url)
    http = _create_unlimited_client(DefaultAioHttpClient)
    return ChatOpenAI(model=name, stream_usage=True, max_retries=0, http_async_client=http, **options)
