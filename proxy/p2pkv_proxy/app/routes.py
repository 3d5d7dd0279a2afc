"""The HTTP routes."""

import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import cache, partial
from importlib import metadata
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from p2pkv_proxy.api.adapter import Adapter
from p2pkv_proxy.api.completions.bodies import DetokenizeBody
from p2pkv_proxy.api.completions.reply import CHAT_COMPLETIONS, COMPLETIONS
from p2pkv_proxy.api.errors import MESSAGES_PATH, error_response
from p2pkv_proxy.api.messages.reply import MESSAGES
from p2pkv_proxy.api.responses.reply import RESPONSES
from p2pkv_proxy.api.validation import Body
from p2pkv_proxy.app.access import Access
from p2pkv_proxy.app.generate import PromptHandler
from p2pkv_proxy.app.intake import Intake
from p2pkv_proxy.app.openapi import describe_api
from p2pkv_proxy.core.errors import ApiError, shutting_down
from p2pkv_proxy.dispatch.dispatcher import Dispatcher, Origin, loggable
from p2pkv_proxy.generation.request import Json

log = logging.getLogger(__name__)

_GENERATING_ROUTES: dict[str, Adapter[Any]] = {
    "/v1/completions": COMPLETIONS,
    "/v1/chat/completions": CHAT_COMPLETIONS,
    "/v1/responses": RESPONSES,
    MESSAGES_PATH: MESSAGES,
}
_BODIES_BY_PATH: dict[str, list[type[Body]]] = {
    **{path: [adapter.body_type] for path, adapter in _GENERATING_ROUTES.items()},
    f"{MESSAGES_PATH}/count_tokens": [MESSAGES.body_type],
    "/tokenize": [COMPLETIONS.body_type, CHAT_COMPLETIONS.body_type],
    "/detokenize": [DetokenizeBody],
}
_SPELLINGS = {True: ("true", "1", "yes", "on"), False: ("false", "0", "no", "off")}
# vLLM's query parameters for a reset. Each has the one value that describes what p2pkv does, and the reason.
_RESET_PARAMETERS = {
    "reset_running_requests": (False, "running requests are never preempted for a reset"),
    "reset_external": (True, "a reset always empties the host tiers too"),
}


def _api_routes(handler: PromptHandler, dispatcher: Dispatcher, intake: Intake) -> APIRouter:
    """The routes that `--api-key` guards."""
    api = APIRouter()
    created = int(time.time())

    def add_generating_route(path: str, adapter: Adapter[Any]) -> None:
        @api.post(path)
        async def generate(request: Request) -> Response:
            origin = Origin(time.monotonic(), request.headers.get("x-request-id"))
            return await intake.handle(request, partial(handler.generate, adapter, origin))

    for path, adapter in _GENERATING_ROUTES.items():
        add_generating_route(path, adapter)

    async def answer_with(write_reply: Callable[[bytes], Awaitable[bytes]], request: Request) -> Response:
        return Response(await intake.handle(request, write_reply), media_type="application/json")

    @api.post(f"{MESSAGES_PATH}/count_tokens")
    async def count_tokens(request: Request) -> Response:
        return await answer_with(handler.count_tokens, request)

    @api.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await answer_with(handler.tokenize, request)

    @api.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await answer_with(handler.detokenize, request)

    def describe_model(name: str) -> Json:
        description: Json = {"id": name, "object": "model", "created": created, "owned_by": "p2pkv"}
        with suppress(ApiError):  # the context length is unknown until a worker has joined
            description["max_model_len"] = handler.model_limits().context_len
        return description

    @api.get("/v1/models")
    async def models() -> Response:
        return JSONResponse(
            {"object": "list", "data": list(map(describe_model, handler.preparer.model_names))}
        )

    @api.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if not name:  # a trailing slash
            return await models()
        handler.preparer.check_model(name)
        return JSONResponse(describe_model(name))

    @api.get("/status")
    async def status() -> Response:
        return JSONResponse(dispatcher.status().describe())

    return api


def _operator_routes(dispatcher: Dispatcher) -> APIRouter:
    """The routes that act on the whole fleet."""
    operator = APIRouter()

    @operator.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        for name, value in request.query_params.multi_items():
            if name not in _RESET_PARAMETERS:
                raise ApiError(400, f"unknown query parameter {name[:64]!r}", name[:64])
            supported, reason = _RESET_PARAMETERS[name]
            if value.lower() not in _SPELLINGS[supported]:
                raise ApiError(400, f"{name} can only be {str(supported).lower()}: {reason}", name)
        await dispatcher.reset_prefix_cache()
        return JSONResponse({"success": True})

    return operator


def _probe_routes(dispatcher: Dispatcher) -> APIRouter:
    """The routes for load balancers and monitoring, which need no key."""
    probes = APIRouter()

    @probes.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @probes.get("/ready")
    async def ready() -> Response:
        try:
            if dispatcher.is_shutting_down:
                raise shutting_down()
            dispatcher.fleet.require_topology()
        except ApiError as error:  # the exception handler would count it as a refused request
            return error_response(error)
        return JSONResponse({"status": "ready"})

    @probes.get("/version")
    async def version(request: Request) -> Response:
        return JSONResponse({"version": request.app.version})

    @probes.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(dispatcher.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return probes


def _installed_version() -> str:
    try:
        return metadata.version("p2pkv")
    except metadata.PackageNotFoundError:  # it runs from a source tree
        return "unknown"


def _log_refusal(request: Request, error: ApiError) -> None:
    """The message is left out, because it may quote the client's text."""
    fields: dict[str, object] = {"status": error.status, "route": loggable(request.scope["path"])}
    details = {
        "field": error.param,
        "code": error.code,
        "client_request": request.headers.get("x-request-id"),
    }
    fields |= {name: loggable(value) for name, value in details.items() if value}
    log.info("refused", extra={"fields": fields})


def create_app(handler: PromptHandler, dispatcher: Dispatcher, intake: Intake, access: Access) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        dispatcher.start()
        yield

    async def refuse(request: Request, cause: Exception) -> Response:
        if isinstance(cause, ApiError):
            error = cause
        elif isinstance(cause, HTTPException) and cause.status_code == 404:
            error = ApiError(
                404, f"Not Found: {request.scope['path'][:256]} is no route; /openapi.json lists them"
            )
        elif isinstance(cause, HTTPException):
            error = ApiError(cause.status_code, cause.detail)
        else:
            error = ApiError(400, "the client hung up")
        dispatcher.metrics.count_refusal(error)
        _log_refusal(request, error)
        return error_response(error, request.scope["path"])

    # FastAPI's pages for the document load their scripts from other hosts, so they are left out.
    app = FastAPI(
        title="p2pkv", version=_installed_version(), lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.openapi = cache(partial(describe_api, app, _BODIES_BY_PATH))  # type: ignore[method-assign]
    guards = [Depends(access.require_client)] if access.has_api_keys else None
    app.include_router(_api_routes(handler, dispatcher, intake), dependencies=guards)
    app.include_router(_operator_routes(dispatcher), dependencies=[Depends(access.require_operator)])
    app.include_router(_probe_routes(dispatcher))
    for exception_type in ApiError, HTTPException, ClientDisconnect:
        app.add_exception_handler(exception_type, refuse)
    return app
