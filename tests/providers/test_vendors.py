"""The vendor table, API key and base URL resolution, and provider plug-ins."""

import sys
from itertools import count

import pytest

from reactive_chat import ConfigurationError, chat_model
from reactive_chat.providers.vendors import CHAT_COMPLETIONS_VENDORS, VENDORS
from tests.support.openai_chat import encode_response
from tests.support.server import Reply

parametrize_vendors = pytest.mark.parametrize(
    "vendor", CHAT_COMPLETIONS_VENDORS, ids=lambda vendor: vendor.name
)


@pytest.fixture(autouse=True)
def set_all_api_keys(monkeypatch, server):
    server.reply(Reply(encode_response("a")))
    for vendor in VENDORS.values():
        for name in vendor.key_variables:
            monkeypatch.setenv(name, f"secret-{name}")
        for name in vendor.url_variables:
            monkeypatch.delenv(name, raising=False)


def get_secret_headers(request):
    assert "secret-" not in request.path + request.body.decode()
    return {name: value for name, value in request.headers.items() if "secret-" in value}


def test_vendor_names_are_unique():
    assert len(CHAT_COMPLETIONS_VENDORS) >= 25 and all(
        VENDORS[vendor.name] is vendor for vendor in CHAT_COMPLETIONS_VENDORS
    )


@parametrize_vendors
def test_vendor_sends_only_its_own_api_key(server, vendor):
    assert chat_model(f"{vendor.name}:m", base_url=f"{server.url}/v1").call("Hi").text == "a"
    (request,), key = server.requests, f"secret-{vendor.key_variables[0]}"
    assert request.path == "/v1/chat/completions"
    assert get_secret_headers(request) == (
        {"api-key": key} if vendor.name == "azure" else {"authorization": f"Bearer {key}"}
    )


@parametrize_vendors
def test_missing_key_does_not_fall_back_to_another_vendor(server, monkeypatch, vendor):
    for name in vendor.key_variables:
        monkeypatch.delenv(name)
    if vendor.name in ("openai-compatible", "vllm", "llamacpp", "lmstudio"):
        chat_model(f"{vendor.name}:m", base_url=server.url).call("Hi")
        assert not get_secret_headers(server.requests[0])
    else:
        with pytest.raises(ConfigurationError, match=vendor.key_variables[0]):
            chat_model(f"{vendor.name}:m", base_url=server.url).call("Hi")


@pytest.mark.parametrize(
    ("vendor", "variable", "suffix", "path"),
    [
        *[
            ("azure", "AZURE_OPENAI_ENDPOINT", suffix, "/openai/v1/chat/completions")
            for suffix in ("", "/", "/openai", "/openai/v1/")
        ],
        (
            "azure",
            "AZURE_OPENAI_ENDPOINT",
            "/openai/deployments/d?v=1",
            "/openai/deployments/d/chat/completions?v=1",
        ),
        ("groq", "GROQ_BASE_URL", "/proxy", "/proxy/openai/v1/chat/completions"),
        ("cerebras", "CEREBRAS_BASE_URL", "", "/v1/chat/completions"),
    ],
)
def test_base_url_is_resolved_from_the_environment(server, monkeypatch, vendor, variable, suffix, path):
    monkeypatch.setenv(variable, server.url + suffix)
    chat_model(f"{vendor}:m").call("Hi")
    assert server.requests[0].path == path


def test_missing_azure_endpoint_error_names_the_variable():
    with pytest.raises(ConfigurationError, match="AZURE_OPENAI_ENDPOINT"):
        chat_model("azure:m")


@pytest.mark.parametrize("vendor", ["openai", "azure"])
@pytest.mark.parametrize("is_async", [False, True])
def test_callable_api_key_supplies_a_bearer_token_per_request(server, vendor, is_async):
    counter = count()

    def get_token():
        return f"secret-{next(counter)}"

    async def get_token_async():
        return get_token()

    model = chat_model(f"{vendor}:m", base_url=server.url, api_key=get_token_async if is_async else get_token)
    for _ in range(2):
        model.call("Hi")
    assert [*map(get_secret_headers, server.requests)] == [
        {"authorization": f"Bearer secret-{n}"} for n in (0, 1)
    ]


PLUGIN = """
from reactive_chat import FinishReason
from reactive_chat.providers.wire import Decoder, Vendor, Wire, WireRequest

class AcmeDecoder(Decoder):
    def __init__(self, out):
        self.out = out

    def feed(self, event):
        if event == b"END":
            self.out.finish(FinishReason.STOP, "END")
            self.out.end()
        else:
            self.out.text(event.decode())

class Acme(Wire):
    options = frozenset()

    def encode(self, prompt, workarounds):
        return WireRequest("/say", {"to": self.target.model, "text": prompt.messages[-1].text})

    def decoder(self, out, body):
        return AcmeDecoder(out)

VENDOR = Vendor("acme", None, wire="acme_chat:Acme", key_header="x-acme")
"""


def test_third_party_protocol_is_registered_through_an_entry_point(server, tmp_path, monkeypatch, request):
    (tmp_path / "acme_chat.py").write_text(PLUGIN)
    (dist_info := tmp_path / "acme_chat-1.0.dist-info").mkdir()
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-chat\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text("[reactive_chat.providers]\nacme = acme_chat:VENDOR\n")
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop("acme_chat", None))
    server.reply(Reply(b"data: Hel\n\ndata: lo\n\ndata: END\n\n"))
    response = chat_model("acme:m", base_url=server.url, api_key="secret-acme").call("Hi")
    assert (response.text, response.metadata.provider) == ("Hello", "acme")
    (http_request,) = server.requests
    assert (http_request.path, http_request.json, get_secret_headers(http_request)) == (
        "/say",
        {"to": "m", "text": "Hi"},
        {"x-acme": "secret-acme"},
    )
