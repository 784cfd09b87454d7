"""The outermost middleware. vLLM's own asks for the key only under some paths."""

from collections.abc import Awaitable

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

from feelscope.generation.vllm.serving.allowed import ROUTES

PREFLIGHT = {"origin", "access-control-request-method"}


class Door:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        answer = self._app if scope["type"] == "lifespan" else self._answer(scope)
        return answer(scope, receive, send)

    def _answer(self, scope: Scope) -> ASGIApp:
        keys = scope["app"].state.feelscope_keys  # Without our plugin, nothing gets past this.
        headers = Headers(scope=scope)
        # A browser sends no key with this question, and the CORS middleware alone answers it.
        preflight = scope.get("method") == "OPTIONS" and set(headers) >= PREFLIGHT
        known = AuthenticationMiddleware(self._app, keys).verify_token(headers)
        if keys and not (known or preflight):
            return _refusal(401, "The API key is missing or wrong.")
        if get_route_path(scope).rstrip("/") not in ROUTES:
            return _refusal(404, f"A watched server has only {', '.join(ROUTES)}.")
        return self._app


def _refusal(status: int, message: str) -> ASGIApp:
    error = {"message": message, "type": "invalid_request_error", "code": status}
    return JSONResponse({"error": error}, status)
