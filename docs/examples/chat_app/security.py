"""Keeps other sites from using the app."""

from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse

CONTENT_SECURITY_POLICY = "default-src 'self'; base-uri 'none'; frame-ancestors 'none'"


def require_same_origin(app):
    """Reject cross-origin writes. The cookie does not prevent CSRF, because other local ports share it."""

    async def check_origin(scope, receive, send):
        async def send_with_policy(message):
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["content-security-policy"] = CONTENT_SECURITY_POLICY
            await send(message)

        request = Request(scope)
        is_allowed = (
            request.method == "GET" or request.headers.get("origin") == f"http://{request.url.netloc}"
        )
        handler = app if is_allowed else PlainTextResponse("Cross-origin requests are not allowed.", 403)
        await handler(scope, receive, send_with_policy)

    return check_origin


SECURITY_MIDDLEWARE = [
    # Prevents DNS rebinding, in which another site's hostname resolves to 127.0.0.1.
    Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"]),
    Middleware(require_same_origin),
]
