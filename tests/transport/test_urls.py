"""URLs are normalized as httpx normalizes them."""

import random

import httpx
import pytest

from reactive_chat.transport.urls import normalize_url

COMPONENTS = [
    ["http://", "https://", "https://", "HTTP://", "ftp://"],
    "a.example A.example localhost xn--caf-dma.example café.example 127.0.0.1 10.0.255.9 1.2.3.256".split()
    + "01.2.3.4 1.2.3.4. 1.2.3 1234 [::1] a_b a..b".split(),
    ["", "", "", ":80", ":443", ":8080", ":4430", ":080", ":0", ":99999", ":", ":x"],
    *[
        [
            "",
            "",
            "/",
            "/v1",
            "/.",
            "/..",
            "/a.b",
            "/a%3Ab",
            "/%",
            "/a:b@c",
            "/a b",
            "/é",
            "?",
            "?a=1&b",
            "#",
            "\n",
        ]
    ]
    * 3,
]


def test_result_equals_that_of_httpx():
    generator = random.Random(0)
    for _ in range(3000):
        url = "".join(map(generator.choice, COMPONENTS))
        try:
            expected = httpx.URL(url)
        except httpx.InvalidURL:
            with pytest.raises(ValueError):
                normalize_url(url)
        else:
            actual = normalize_url(url)
            assert (actual.text, actual.scheme, actual.host) == (
                str(expected),
                expected.scheme,
                expected.host,
            )
