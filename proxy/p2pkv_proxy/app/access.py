"""Who may call the HTTP routes."""

import os
import secrets

from starlette.requests import Request

from p2pkv.net import keys
from p2pkv.net.addresses import names_loopback
from p2pkv_proxy.core.errors import ApiError

# A browser or a gateway on this machine adds one of these when it speaks for someone else.
_RELAY_HEADERS = "origin", "forwarded", "x-forwarded-for"


class Access:
    """The guards of the routes. Each raises the error for a caller that it refuses."""

    def __init__(self, api_keys: list[str], cluster_key: str | None, insecure: bool) -> None:
        self.has_api_keys = bool(api_keys)
        self._api_keys = api_keys
        self._cluster_key = cluster_key
        self._insecure = insecure

    async def require_client(self, request: Request) -> None:
        if self._api_keys and not _has_api_key(request, self._api_keys):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def require_operator(self, request: Request) -> None:
        """Admits those who could also drain a worker through the control port."""
        route = request.url.path
        if self._cluster_key:
            if not _bears_one_of(request, [self._cluster_key]):
                message = f"{route} needs {keys.VARIABLE} as the bearer token; an API key is not enough"
                raise ApiError(401, message, code="invalid_cluster_key")
            return
        await self.require_client(request)
        if not (self._insecure or _is_direct_from_loopback(request)):
            message = (
                f"without {keys.VARIABLE} or --insecure, {route} is taken only from the proxy's own machine, "
                "and not through a browser or a gateway"
            )
            raise ApiError(403, message, code="operators_only")


def _has_api_key(request: Request, api_keys: list[str]) -> bool:
    """Anthropic's clients have a header of their own for it."""
    return _bears_one_of(request, api_keys) or _header_is_one_of(request, "x-api-key", api_keys)


def _bears_one_of(request: Request, tokens: list[str]) -> bool:
    return _header_is_one_of(request, "authorization", [f"Bearer {token}" for token in tokens])


def _header_is_one_of(request: Request, name: str, values: list[str]) -> bool:
    given = request.headers.get(name, "").encode("latin-1")
    return any(secrets.compare_digest(given, os.fsencode(value)) for value in values)


def _is_direct_from_loopback(request: Request) -> bool:
    if request.client is None or not names_loopback(request.client.host):
        return False
    return not any(name in request.headers for name in _RELAY_HEADERS)
