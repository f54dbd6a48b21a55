"""Selects the proxy for a URL from the environment.

httpx rejects an IPv6 network in `NO_PROXY`, and httpx and urllib ignore an IPv4 network and `*.domain`.
"""

from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address, ip_network

from yarl import URL

from reactive_chat.domain.errors import ConfigurationError

_SCHEMES = "http", "https", "socks4", "socks4a", "socks5", "socks5h"


def select_proxy(url: URL, settings: Mapping[str, str]) -> URL | None:
    """Return the proxy for `url`, if any. `settings` is the result of `urllib.request.getproxies`."""
    name = url.scheme if settings.get(url.scheme) else "all"
    exclusions = settings.get("no", "").lower().replace(",", " ").split()
    if not (value := settings.get(name)) or any(_matches_exclusion(url, entry) for entry in exclusions):
        return None
    with suppress(ValueError):
        proxy = URL(value if "://" in value else f"http://{value}")
        if proxy.scheme in _SCHEMES and proxy.host:
            return proxy
    # The value is omitted, since it may contain a password.
    raise ConfigurationError(f"{name.upper()}_PROXY must be a proxy URL with a scheme in {_SCHEMES}")


def _matches_exclusion(url: URL, entry: str) -> bool:
    """`entry` is `*`, an IP network, or `[scheme://]host[:port]`. A domain includes its subdomains."""
    host = (url.host or "").rstrip(".")
    with suppress(ValueError):
        return ip_address(host) in ip_network(entry, strict=False)
    try:
        pattern = URL(entry if "://" in entry else f"all://{entry}")
    except ValueError:
        return False
    if pattern.scheme not in ("all", url.scheme) or pattern.explicit_port not in (None, url.port):
        return False
    return pattern.host == "*" or f".{host}".endswith("." + (pattern.host or "").strip("*."))
