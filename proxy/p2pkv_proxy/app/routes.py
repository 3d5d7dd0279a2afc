"""The HTTP routes."""

import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from fastapi import APIRouter, Depends, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from p2pkv_proxy.api.bodies import ChatBody, CompletionBody
from p2pkv_proxy.api.options import Body
from p2pkv_proxy.api.replies import Json, error_response
from p2pkv_proxy.app.generate import Generator
from p2pkv_proxy.app.intake import Intake
from p2pkv_proxy.core.errors import ApiError, shutting_down
from p2pkv_proxy.core.routing import routes
from p2pkv_proxy.dispatch.dispatcher import Dispatcher


def _api(generator: Generator, dispatcher: Dispatcher, intake: Intake) -> APIRouter:
    api, created = APIRouter(), int(time.time())

    async def generate(kind: type[Body], request: Request) -> Response:
        return await intake.handle(request, partial(generator.answer, kind, arrived_at=time.monotonic()))

    @api.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(CompletionBody, request)

    @api.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(ChatBody, request)

    @api.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return Response(await intake.handle(request, generator.tokenize), media_type="application/json")

    @api.get("/v1/models")
    async def models() -> Response:
        model: Json = {"object": "model", "created": created, "owned_by": "p2pkv"}
        with suppress(ApiError):  # only workers know it
            model["max_model_len"] = generator.limits().context
        data = [{"id": name, **model} for name in generator.model_names]
        return JSONResponse({"object": "list", "data": data})

    @api.get("/status")
    async def status() -> Response:
        workers = [worker.beat.describe() for worker in dispatcher.fleet.workers.values()]
        return JSONResponse({"workers": workers})

    return api


def _probes(dispatcher: Dispatcher) -> APIRouter:
    probes = APIRouter()

    @probes.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @probes.get("/ready")
    async def ready() -> Response:
        try:
            if dispatcher.leaving:
                raise shutting_down()
            routes(dispatcher.fleet)
        except ApiError as error:  # answered here, since a probe is no refused request
            return error_response(error)
        return JSONResponse({"status": "ready"})

    @probes.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(dispatcher.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return probes


def create_app(generator: Generator, dispatcher: Dispatcher, intake: Intake, api_keys: list[str]) -> FastAPI:
    accepted = [f"Bearer {key}".encode() for key in api_keys]

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        dispatcher.start()
        yield

    async def authorize(request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if not any(secrets.compare_digest(given, header) for header in accepted):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def refuse(_: Request, cause: Exception) -> Response:
        error = cause if isinstance(cause, ApiError) else ApiError(400, "the client hung up")
        if isinstance(cause, HTTPException):
            error = ApiError(cause.status_code, cause.detail)
        dispatcher.metrics.count_refusal(error)
        return error_response(error)

    app = FastAPI(title="p2pkv", lifespan=lifespan, openapi_url=None)
    guards = [Depends(authorize)] if api_keys else None
    app.include_router(_api(generator, dispatcher, intake), dependencies=guards)
    app.include_router(_probes(dispatcher))
    for kind in ApiError, HTTPException, ClientDisconnect:
        app.add_exception_handler(kind, refuse)
    return app
