"""The HTTP routes."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from fastapi import APIRouter, Depends, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from p2pkv_proxy.api.bodies import Body, ChatBody, CompletionBody
from p2pkv_proxy.api.replies import Json, error_response
from p2pkv_proxy.app.access import Access
from p2pkv_proxy.app.generate import PromptHandler
from p2pkv_proxy.app.intake import Intake
from p2pkv_proxy.core.errors import ApiError, shutting_down
from p2pkv_proxy.dispatch.dispatcher import Dispatcher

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

    async def generate(body_type: type[Body], request: Request) -> Response:
        return await intake.handle(request, partial(handler.generate, body_type, arrived_at=time.monotonic()))

    @api.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(CompletionBody, request)

    @api.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(ChatBody, request)

    @api.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return Response(await intake.handle(request, handler.tokenize), media_type="application/json")

    @api.get("/v1/models")
    async def models() -> Response:
        model: Json = {"object": "model", "created": created, "owned_by": "p2pkv"}
        with suppress(ApiError):  # the context length is unknown until a worker has joined
            model["max_model_len"] = handler.model_limits().context_len
        data = [{"id": name, **model} for name in handler.model_names]
        return JSONResponse({"object": "list", "data": data})

    @api.get("/status")
    async def status() -> Response:
        return JSONResponse({"workers": [worker.describe() for worker in dispatcher.statuses()]})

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

    @probes.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(dispatcher.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return probes


def create_app(handler: PromptHandler, dispatcher: Dispatcher, intake: Intake, access: Access) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        dispatcher.start()
        yield

    async def refuse(_: Request, cause: Exception) -> Response:
        if isinstance(cause, ApiError):
            error = cause
        elif isinstance(cause, HTTPException):
            error = ApiError(cause.status_code, cause.detail)
        else:
            error = ApiError(400, "the client hung up")
        dispatcher.metrics.count_refusal(error)
        return error_response(error)

    app = FastAPI(title="p2pkv", lifespan=lifespan, openapi_url=None)
    guards = [Depends(access.require_client)] if access.has_api_keys else None
    app.include_router(_api_routes(handler, dispatcher, intake), dependencies=guards)
    app.include_router(_operator_routes(dispatcher), dependencies=[Depends(access.require_operator)])
    app.include_router(_probe_routes(dispatcher))
    for exception_type in ApiError, HTTPException, ClientDisconnect:
        app.add_exception_handler(exception_type, refuse)
    return app
