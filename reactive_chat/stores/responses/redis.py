"""Cached responses in Redis, with one key for each. The server deletes the expired ones."""

import re
from itertools import batched
from math import ceil

from reactive_chat._internal.redis_client import translate_redis_errors
from reactive_chat.stores.backends import Redis
from reactive_chat.stores.responses.base import ResponseStore


class RedisResponses(Redis, ResponseStore):
    def read_response(self, key: str) -> bytes | None:
        return self._execute("GET", self._build_key("response", key)) or None

    def write_response(self, key: str, entry: bytes, ttl: float | None) -> None:
        self._execute(
            "SET", self._build_key("response", key), entry, *(("PX", ceil(ttl * 1000)) if ttl else ())
        )

    def delete_responses(self, prefix: str = "") -> None:
        pattern = re.escape(self._build_key("response", prefix)) + "*"
        with translate_redis_errors():
            for keys in batched(self._redis.scan_iter(pattern, count=1000), 1000, strict=False):
                self._redis.unlink(*keys)
