"""Authorizes Bedrock requests with a bearer token, or with a signature from the AWS credential chain."""

import asyncio
import hmac
import os
import time
from collections.abc import Mapping
from hashlib import sha256
from threading import RLock
from typing import Any
from urllib.parse import parse_qsl, quote, urlsplit

from reactive_chat._internal.extras import MissingExtraError, import_extra
from reactive_chat.auth.credentials import ApiKey, KeyCredentials, MissingKeyError
from reactive_chat.domain.errors import AuthenticationError, ChatError, ConfigurationError
from reactive_chat.providers.bedrock.regions import find_region
from reactive_chat.providers.wire import Wire


class _AwsEnvironment(dict[str, str]):
    """Environment variables, whose `get` loads the profile's region if AWS_DEFAULT_REGION is not set."""

    def get(self, name: str, default: Any = None) -> Any:
        if name != "AWS_DEFAULT_REGION" or super().get(name, "").strip():
            return super().get(name, default)
        try:
            return str(_create_session().get_scoped_config().get("region", ""))
        except MissingExtraError:
            return ""
        except Exception as error:
            raise ConfigurationError(f"Cannot read the AWS profile: {error}") from None


def _create_session() -> Any:
    return import_extra("botocore.session", "aws").Session()


def _find_role(session: Any, source: Any) -> str | None:
    """Return the configured role whose keys `source` rotates, if there is one."""
    method = source and source.method
    if method not in ("assume-role", "assume-role-with-web-identity", "sso"):
        return None
    profile = session.get_scoped_config()
    settings = [profile.get(name) for name in ("role_arn", "sso_account_id", "sso_role_name")]
    return repr([method, os.environ.get("AWS_ROLE_ARN"), *settings])


class _CredentialChain:
    """botocore's credential chain. It performs blocking file, subprocess and network I/O."""

    def __init__(self) -> None:
        self._lock = RLock()  # A `Lock` created before gevent's patch would deadlock two greenlets.
        self._source: Any = None
        self._role: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Exclude credentials from pickling. The copy resolves them again."""
        return _CredentialChain, ()

    async def get_principal(self) -> object:
        credentials = await asyncio.to_thread(self._load_credentials)
        return self._role or (credentials.access_key, credentials.secret_key)

    async def get_credentials(self) -> Any:
        """Use a thread only to load or refresh credentials, since a thread switch costs more than signing."""
        refresh_needed = getattr(self._source, "refresh_needed", None)  # Static keys do not have it.
        if self._source is None or (refresh_needed and refresh_needed()):
            return await asyncio.to_thread(self._load_credentials)
        return self._source.get_frozen_credentials()

    def _load_credentials(self) -> Any:
        try:
            with self._lock:
                if self._source is None:
                    session = _create_session()
                    self._source = session.get_credentials()
                    self._role = _find_role(session, self._source)
            if self._source is not None:
                return self._source.get_frozen_credentials()
        except ChatError:
            raise
        except Exception as error:
            raise AuthenticationError(f"Cannot resolve AWS credentials: {error}") from None
        raise MissingKeyError(
            "No AWS credentials: set AWS_BEARER_TOKEN_BEDROCK or pass api_key, or set AWS_PROFILE, "
            "or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )


class AwsCredentials(KeyCredentials):
    """Uses the API key if there is one, and otherwise signs each request."""

    def __init__(self, wire: Wire, key: ApiKey | None) -> None:
        super().__init__(wire, key)
        self._chain = _CredentialChain()
        if self._key is None:
            self._region = find_region(wire.target.base_url, wire.target.model, self.environment())

    @classmethod
    def environment(cls) -> Mapping[str, str]:
        return _AwsEnvironment(os.environ)

    def get_principal(self) -> object:
        return self._chain.get_principal if self._key is None else super().get_principal()

    async def headers(self, url: str, headers: dict[str, str], body: bytes) -> dict[str, str]:
        if self._key is not None:
            return await super().headers(url, headers, body)
        return self._sign_request(await self._chain.get_credentials(), url, body)

    def _sign_request(self, credentials: Any, url: str, body: bytes) -> dict[str, str]:
        """Return Signature Version 4 headers. botocore's signer would log the session token."""
        target = urlsplit(url)
        timestamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        scope = f"{timestamp[:8]}/{self._region}/bedrock/aws4_request"
        token = {"x-amz-security-token": credentials.token} if credentials.token else {}
        headers = {"x-amz-date": timestamp, **token}
        signed_headers = {"host": target.netloc, **headers}
        names, query = ";".join(signed_headers), parse_qsl(target.query, keep_blank_values=True)
        canonical_request = [
            "POST",
            quote(target.path),  # Double-encoded, as every service except S3 requires.
            "&".join(map("=".join, sorted((quote(key, ""), quote(value, "")) for key, value in query))),
            "".join(f"{name}:{value}\n" for name, value in signed_headers.items()),
            names,
            sha256(body).hexdigest(),
        ]
        request_hash = sha256("\n".join(canonical_request).encode()).hexdigest()
        digest = f"AWS4{credentials.secret_key}".encode()
        for component in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{timestamp}\n{scope}\n{request_hash}"):
            digest = hmac.digest(digest, component.encode(), "sha256")
        prefix = f"AWS4-HMAC-SHA256 Credential={credentials.access_key}/{scope}"
        return headers | {"authorization": f"{prefix}, SignedHeaders={names}, Signature={digest.hex()}"}
