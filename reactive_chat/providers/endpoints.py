"""Builds base URLs from the environment variables that name a resource, a workspace or a region."""

import re

from reactive_chat._internal.lazy_regex import compile_lazily
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.providers.wire import Environment, Vendor, find_variable

_DASHSCOPE_PATH = compile_lazily(r"/(api/v1|compatible-mode/v1|apps/anthropic)/?$")
_DASHSCOPE_HOSTS = {"cn-beijing": "dashscope", "cn-hongkong": "cn-hongkong.dashscope"}


def find_foundry_url(vendor: Vendor, environment: Environment) -> str | None:
    resource = _find_host_label(environment, "ANTHROPIC_FOUNDRY_RESOURCE")
    return resource and f"https://{resource}.services.ai.azure.com/anthropic"


def find_dashscope_url(vendor: Vendor, environment: Environment) -> str | None:
    path = (vendor.base_url or "").partition(".com")[2]
    if url := find_variable(environment, ["DASHSCOPE_BASE_URL"]):
        return _DASHSCOPE_PATH.sub(path, url)  # One host serves every protocol, each at its own path.
    region = _find_host_label(environment, "DASHSCOPE_REGION") or "cn-beijing"
    if workspace := _find_host_label(environment, "DASHSCOPE_WORKSPACE"):
        return f"https://{workspace}.{region}.maas.aliyuncs.com{path}"
    return f"https://{_DASHSCOPE_HOSTS.get(region, 'dashscope-intl')}.aliyuncs.com{path}"


def _find_host_label(environment: Environment, name: str) -> str | None:
    label = find_variable(environment, [name])
    if label and not re.fullmatch(r"[\w-]+", label, re.ASCII):
        raise ConfigurationError(f"{name} must contain only letters, digits, '_' and '-', got {label!r}")
    return label
