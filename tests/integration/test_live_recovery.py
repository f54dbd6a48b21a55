"""Live servers and the local model complete an answer whose first stream is cut."""

import pytest

from reactive_chat import ChatClient, advisors, chat_model, fallback
from reactive_chat import operators as chat
from tests.support.ollama_server import MODEL
from tests.support.openai_chat import create_mock_model, encode_event
from tests.support.server import TRUNCATE, Reply, Server

pytestmark = pytest.mark.slow
QUESTION = "What is the capital of France?"
OPTIONS = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(params=["ollama", "llamacpp", "local"])
def backup(request):
    if (provider := request.param) == "local":
        pytest.importorskip("mistralrs")
        return chat_model("local:HuggingFaceTB/SmolLM2-135M-Instruct", **OPTIONS)
    url = request.getfixturevalue(provider) + ("/v1" if provider == "llamacpp" else "")
    return chat_model(f"{provider}:{MODEL}", base_url=url, api_key="", **OPTIONS)


@pytest.fixture
def server():
    with Server() as running:
        yield running


def create_cut_model(server, text):
    return create_mock_model(server.reply(Reply(encode_event(text), TRUNCATE)), retries=0)


@pytest.mark.parametrize("backup", ["llamacpp", "local"], indirect=True)
@pytest.mark.parametrize("emitted", ["The capital of France", "The capital of France is "])
def test_a_cut_answer_is_continued(backup, server, emitted):
    records, model = [], fallback(create_cut_model(server, emitted), backup, recovery="continue")
    client = ChatClient(model, advisors=[advisors.meter(records.append)])
    text = "".join(client.prompt(QUESTION).stream().content())
    assert text.startswith("The capital of France is Paris")
    assert [record.outcome for record in records] == ["error", "completed"]


@pytest.mark.parametrize(
    ("backup", "recovery"),
    [("ollama", "continue"), ("llamacpp", "restart"), ("local", "restart")],
    indirect=["backup"],
)
def test_a_cut_answer_is_restarted(backup, recovery, server):
    model = fallback(create_cut_model(server, "It is Lyon"), backup, recovery=recovery)
    assert (
        model.stream(QUESTION).pipe(chat.aggregate()).run().text.startswith("The capital of France is Paris")
    )
