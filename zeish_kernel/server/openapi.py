"""The OpenAPI document, derived from the SDK's operations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from zeish_kernel.api import operations as ops
from zeish_kernel.api.records import TimedOutCell
from zeish_kernel.base.version import VERSION
from zeish_kernel.kernel.message import Json
from zeish_kernel.server.api import Kind, media_type, takes_idempotency_key
from zeish_kernel.server.limits import MAX_JSON, Limits

_BINARY = {"type": "string", "format": "binary"}
_ERRORS = {
    "400": "An argument can't be used, or the client's `Zeish-Version` is another (`version_mismatch`)",
    "401": "The key or the token is missing, wrong or expired",
    "404": "No such sandbox, snapshot, template, file or command",
    "408": "The operation's timeout ran out",
    "409": "The sandbox isn't running, has gone back (`went_back`), or the operation failed in it",
    "413": "The request is too large",
    "422": "The idempotency key came with another request",
    "429": "Too many requests (`rate_limited`), or no room for another machine or request (`at_capacity`)",
    "507": "A disk is full, or the tenant's storage",
}


@dataclass
class Problem:
    code: str
    message: str
    cause: str
    cure: str
    cell: TimedOutCell | None = None


@dataclass
class Error:
    """Every failure. In a stream that has begun, it is the last line."""

    error: Problem


@dataclass
class Health:
    status: str


def _content(media: str, schema: Json) -> Json:
    return {"content": {media: {"schema": schema}}}


def _describe(kind: Kind, arguments: Json, answer: Json) -> Json:
    placed, required = ops.in_route(kind.route), arguments.get("required", [])
    fields, parameters = dict(arguments["properties"]), []
    for name in placed if kind.method == "POST" else list(fields):
        schema = fields.pop(name)
        where = {"name": name, "in": "path" if name in placed else "query", "required": name in required}
        parameters.append({**where, "schema": schema.get("anyOf", [schema])[0]})  # a query has no null
    if takes_idempotency_key(kind):
        parameters.append({"name": "Idempotency-Key", "in": "header", "schema": {"type": "string"}})
    responses: Json = {status: {"$ref": f"#/components/responses/{status}"} for status in _ERRORS}
    if kind.shape == "duplex":
        responses["101"] = {"description": "A WebSocket"}
    else:
        said = "One such object a line" if "ndjson" in media_type(kind) else "Done"
        responses["200"] = {
            "description": said,
            **_content(media_type(kind), _BINARY if kind.answer is bytes else answer),
        }
    described: Json = {"operationId": kind.__name__, "summary": kind.__doc__, "security": [{kind.needs: []}]}
    described |= {"parameters": parameters, "responses": responses}
    body: Json = {}
    if kind.shape == "upload":
        body = _content("application/octet-stream", _BINARY)
    elif kind.method == "POST":
        needed = [name for name in required if name in fields]
        schema = {"type": "object", "properties": fields, "required": needed, "additionalProperties": False}
        body = {"required": bool(needed), **_content("application/json", schema)}
    return {**described, "requestBody": body} if body else described


def document(limits: Limits) -> Json:
    kinds: list[Any] = list(dict.fromkeys([Error, Health, *ops.ALL, *(kind.answer for kind in ops.ALL)]))
    found, shared = TypeAdapter.json_schemas(
        [(kind, "validation", ops.adapter(kind)) for kind in kinds],
        ref_template="#/components/schemas/{model}",
    )
    schemas, components = {kind: schema for (kind, _), schema in found.items()}, shared["$defs"]
    paths: dict[str, Json] = {}
    for kind in ops.ALL:
        described = _describe(kind, components.pop(kind.__name__), schemas[kind.answer])
        paths.setdefault(kind.route, {})[kind.method.lower()] = described
    healthy = {"200": {"description": "It serves", **_content("application/json", schemas[Health])}}
    paths["/health"] = {"get": {"operationId": "GetHealth", "security": [], "responses": healthy}}
    about = (
        f"A request's JSON may take {MAX_JSON >> 20} MiB, and a file as much as the sandbox's disk holds. A client "
        f"may make {limits.requests_per_second} requests a second. A token lasts {limits.token_seconds} s. "
        f"Up to {limits.machines} machines run at once."
    )
    failure = _content("application/json", schemas[Error])
    return {
        "openapi": "3.1.0",
        "info": {"title": "zeish-kernel", "version": VERSION, "description": about},
        "servers": [{"url": "/api/v1"}],
        "paths": paths,
        "components": {
            "schemas": components,
            "responses": {status: {"description": text, **failure} for status, text in _ERRORS.items()},
            "securitySchemes": {name: {"type": "http", "scheme": "bearer"} for name in ("key", "token")},
        },
    }
