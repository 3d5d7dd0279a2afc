"""The OpenAPI document. The routes read their bodies themselves, so FastAPI does not know their models."""

from collections.abc import Mapping

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from p2pkv_proxy.api.validation import Body
from p2pkv_proxy.generation.request import Json


def describe_api(app: FastAPI, bodies_by_path: Mapping[str, list[type[Body]]]) -> Json:
    """A path takes any one of its bodies."""
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    body_types = {body_type: None for body_types in bodies_by_path.values() for body_type in body_types}
    references, schemas = models_json_schema(
        [(body_type, "validation") for body_type in body_types], ref_template="#/components/schemas/{model}"
    )
    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    for path, path_bodies in bodies_by_path.items():
        schema = {"anyOf": [references[body_type, "validation"] for body_type in path_bodies]}
        request_body = {"required": True, "content": {"application/json": {"schema": schema}}}
        document["paths"][path]["post"]["requestBody"] = request_body
    return document
