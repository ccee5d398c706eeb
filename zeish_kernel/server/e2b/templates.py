"""E2B's routes for templates: building, tagging, listing and deleting them."""

from __future__ import annotations

import time
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from zeish_kernel.api import operations as ops
from zeish_kernel.api.exceptions import AuthenticationException, InvalidArgumentException, NotFoundException
from zeish_kernel.images import catalog
from zeish_kernel.kernel.message import Json
from zeish_kernel.sandboxes.templates import building, records, storage
from zeish_kernel.sandboxes.templates.log import Line
from zeish_kernel.sandboxes.templates.plan import DIGEST, MOST_STEPS, Named, Plan, Reference, Step
from zeish_kernel.sandboxes.templates.records import Build, Template
from zeish_kernel.sandboxes.templates.registry import Place
from zeish_kernel.server.e2b import control, options
from zeish_kernel.server.e2b.base import Route, unsupported
from zeish_kernel.server.e2b.control import Action, Control

Body = TypeVar("Body", bound=BaseModel)
_UPLOAD = "upload"
_OWN_IMAGES = ("e2bdev/base", "e2bdev/code-interpreter")
"""E2B's own in Docker Hub, which `interpreter` stands in for."""
_SYNONYMS = {"ADD": "COPY", "ARG": "ENV"}
_LEVELS = ("debug", "info", "warn", "error")
_PAGE = 1000
_MOST_TEXT = 1 << 20
_Size = Annotated[int, Field(ge=0, le=1 << 30)]
_Tags = Annotated[list[ops.Name], Field(max_length=100)]
_Text = Annotated[str, Field(max_length=_MOST_TEXT)]


class _Body(BaseModel):
    model_config = ConfigDict(defer_build=True)


class _Request(_Body):
    name: _Text = ""
    alias: _Text = ""
    tags: _Tags = []
    teamID: Any = None
    cpuCount: _Size = 0
    memoryMB: _Size = 0
    minFreeDiskMb: _Size = 0


class _Step(_Body):
    type: ops.Name
    args: list[_Text] = Field(default=[], max_length=2000)
    filesHash: _Text | None = None
    force: bool | None = None


class _Login(_Body):
    type: ops.Name
    username: ops.Text = ""
    password: ops.Text = ""


class _Start(_Body):
    fromImage: _Text = ""
    fromTemplate: _Text = ""
    fromImageRegistry: _Login | None = None
    force: bool = False
    steps: list[_Step] = Field(default=[], max_length=MOST_STEPS)
    startCmd: ops.Text = ""
    readyCmd: ops.Text = ""


class _Assignment(_Body):
    target: _Text
    tags: _Tags = Field(min_length=1)


class _Removal(_Body):
    name: _Text
    tags: _Tags = Field(min_length=1)


def _read(request: Control, kind: type[Body]) -> Body:
    options.refuse_others(request.given, *kind.model_fields)
    given = {name: value for name in kind.model_fields if (value := request.given.get(name)) is not None}
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        raise ops.refusal(error) from None


async def _named(request: Control) -> Template:
    return await request.host.templates.get(request.path_kwargs["id"])


def _names(name: str) -> Json:
    """A template's id is its name."""
    return {"templateID": name, "names": [name], "aliases": [name], "public": False}


async def request_build(request: Control) -> None:
    given = _read(request, _Request)
    name, tag = records.split(given.name or given.alias)
    tags = [*filter(None, [tag]), *given.tags]
    build = await building.request(
        request.host, name, tags, given.cpuCount, given.memoryMB, given.minFreeDiskMb
    )
    request.reply({**_names(name), "buildID": build.id, "tags": build.wanted_tags}, 202)


async def upload_address(request: Control) -> None:
    await _named(request)
    digest, asked = request.path_kwargs["digest"], request.request
    subject = f"{digest}/{int(time.time()) + storage.UPLOAD_SECONDS}"
    scheme = "https" if "https" in (asked.protocol, asked.headers.get("X-Forwarded-Proto")) else "http"
    url = f"{scheme}://{asked.host}/template-files/{subject}?token={request.lasting(_UPLOAD, subject)}"
    request.reply({"present": storage.claim_upload(request.host, digest), "url": url}, 201)


class Upload(Route):
    """Clients send no key here, so the address has a token."""

    label, methods = "E2BTemplateFiles", ("PUT",)

    def authenticate(self) -> object:
        digest, expiry = self.path_kwargs["digest"], self.path_kwargs["expiry"]
        token = self.request.query_arguments.get("token", [b""])[0].decode(errors="replace")
        if not self.is_opened_by(token, _UPLOAD, f"{digest}/{expiry}") or int(expiry) < time.time():
            raise AuthenticationException("The upload's address is wrong, or has expired", "build again")
        return _UPLOAD

    async def answer(self) -> None:
        await storage.store_upload(self.host, self.path_kwargs["digest"], self.inflow.chunks())


def _is_image(request: Control, name: str) -> bool:
    return name in catalog.BUILT_IN or catalog.exists(request.host.store.home, name)


async def _base(request: Control, given: _Start) -> Named | Reference:
    if bool(given.fromImage) == bool(given.fromTemplate):
        raise InvalidArgumentException("A build needs one base", "give `fromImage` or `fromTemplate`")
    if given.fromTemplate:
        return Named(str(await control.template_named(request.host, given.fromTemplate)))
    image, login = given.fromImage.strip(), given.fromImageRegistry
    if login and login.type != "registry":
        raise unsupported(f"from_{login.type}_registry", "give `from_image` the registry's user and password")
    if _is_image(request, image):
        return Named(image, is_image=True)
    name, tag = records.split(image)
    own = (await request.host.templates.all()).get(name)
    # A template that is called after its base would otherwise be built on its own last build.
    if own and own.has_tag(tag) and name != request.path_kwargs["id"]:
        return Named(image)
    if (place := Place.of(image)).registry == "docker.io" and place.path in _OWN_IMAGES:
        return Named(options.TEMPLATES["base"], is_image=True)
    return Reference(image, (login.username, login.password) if login else None)


async def start_build(request: Control) -> None:
    given = _read(request, _Start)
    text = "\0".join([given.startCmd, given.readyCmd, *("\0".join(step.args) for step in given.steps)])
    if len(text) > _MOST_TEXT:
        raise InvalidArgumentException("The steps have over 1 MiB of text", "put it in files, and copy those")
    steps = [
        Step(
            _SYNONYMS.get(kind := step.type.upper(), kind), step.args, step.filesHash or "", bool(step.force)
        )
        for step in given.steps
    ]
    if request.service.credentials.holds_secret(text):
        raise InvalidArgumentException(
            "The template holds the server's key or a token, which must not enter a guest", "leave it out"
        )
    plan = Plan(await _base(request, given), steps, given.startCmd, given.readyCmd, given.force)
    await building.start(request.host, request.path_kwargs["id"], request.path_kwargs["build"], plan)
    request.set_status(202)


def _entry(line: Line) -> Json:
    return {**vars(line), "timestamp": line.timestamp.isoformat()}


async def _log(request: Control) -> tuple[Build, list[Line]]:
    build = (await _named(request)).build(request.path_kwargs["build"])
    lowest = request.query("level", _LEVELS.index) or 0
    return build, [one for one in await request.host.templates.log_of(build) if one.level in _LEVELS[lowest:]]


def _limit(request: Control) -> int:
    return min(max(1, request.query("limit", int) or _PAGE), _PAGE)


async def build_status(request: Control) -> None:
    build, lines = await _log(request)
    page = lines[max(0, request.query("logsOffset", int) or 0) :][: _limit(request)]
    status: Json = {"templateID": request.path_kwargs["id"], "buildID": build.id, "status": build.status}
    if build.error:
        last = [line for line in lines[-20:] if line.step == build.step]
        status["reason"] = {"message": build.error, "step": build.step, "logEntries": [*map(_entry, last)]}
    request.reply({**status, "logs": [], "logEntries": [*map(_entry, page)]})


async def build_logs(request: Control) -> None:
    lines, cursor = (await _log(request))[1], request.query("cursor", int)
    sign = -1 if request.query("direction") == "backward" else 1
    wanted = [
        one for one in lines[::sign] if not cursor or sign * (one.timestamp.timestamp() * 1000 - cursor) >= 0
    ]
    request.reply({"logs": [*map(_entry, wanted[: _limit(request)])]})


def _build(template: Template, build: Build) -> Json:
    finished = {"finishedAt": build.finished_at.isoformat()} if build.finished_at else {}
    return {
        "buildID": build.id,
        "status": build.status,
        "tags": template.tags_of(build.id),
        "createdAt": build.created_at.isoformat(),
        "updatedAt": (build.finished_at or build.created_at).isoformat(),
        **finished,
        "cpuCount": build.cpu_count,
        "memoryMB": build.memory_mb,
        "diskSizeMB": build.disk_mb,
        "envdVersion": control.DAEMON_VERSION,
    }


def _summary(template: Template) -> Json:
    """Sandboxes' starts aren't counted."""
    default, builds = template.tags.get(records.DEFAULT_TAG), list(template.builds.values())
    ready = [build for build in builds if template.tags_of(build.id)]
    shown = _build(template, template.builds[default.build] if default else (ready or builds)[-1])
    return {
        **{name: shown[name] for name in ("buildID", "cpuCount", "memoryMB", "diskSizeMB", "envdVersion")},
        **_names(template.name),
        **({"defaultBuild": shown} if default else {}),
        "buildStatus": shown["status"],
        "buildCount": template.build_count,
        "createdAt": template.created_at.isoformat(),
        "updatedAt": _build(template, builds[-1])["updatedAt"],
        "createdBy": None,
        "lastSpawnedAt": None,
        "spawnCount": 0,
        "isDefault": False,
    }


async def list_templates(request: Control) -> None:
    templates = (await request.host.templates.all()).values()
    if request.request.path == "/templates":  # which has no pages
        return request.reply([*map(_summary, templates)])
    request.reply_page({f"{one.created_at.timestamp():.6f}-{one.name}": one for one in templates}, _summary)


async def get_template(request: Control) -> None:
    template = await _named(request)
    builds = [_build(template, build) for build in reversed(template.builds.values())]
    request.reply({**_summary(template), "builds": builds})


async def list_builds(request: Control) -> None:
    template = await _named(request)
    statuses, tags = (request.query(name, lambda text: text.split(",")) for name in ("statuses", "tags"))
    wanted = {
        f"{build.created_at.timestamp():.6f}-{build.id}": build
        for build in template.builds.values()
        if (not statuses or build.status in statuses)
        and (not tags or {*tags} & {*template.tags_of(build.id)})
    }
    request.reply_page(wanted, lambda build: _build(template, build))


async def find_name(request: Control) -> None:
    """It exists once a sandbox can be made from it."""
    host, text = request.host, request.path_kwargs["id"]
    name, tag = records.split(text)
    if await host.templates.has(text):
        exists = not tag or (await host.templates.get(name)).has_tag(tag)
    else:  # E2B's default templates and snapshots' names lead to something else
        exists = _is_image(request, text) or await control.template_named(host, text) != text
    if not exists:
        raise NotFoundException(f"Template {text[:130]!r} not found", "build it")
    request.reply({"templateID": name, "public": False})


async def delete_template(request: Control) -> None:
    """E2B deletes a snapshot by this route too."""
    if (name := request.path_kwargs["id"]).lower() not in await request.host.templates.all():
        return await control.delete_snapshot(request)
    await building.delete(request.host, name)
    request.reply(None, 204)


async def publish(request: Control) -> None:
    if request.given.get("public"):
        raise unsupported("public", "have the operator build an image, which every tenant can use")
    request.reply(_names((await _named(request)).name))


async def assign_tags(request: Control) -> None:
    given = _read(request, _Assignment)
    (name, tag), tags = records.split(given.target), records.checked_tags(given.tags)
    async with request.host.templates.changing(name) as template:
        template.assign((build := template.tagged(tag)).id, tags, records.now())
    request.host.tasks.spawn(storage.trim(request.host))
    request.reply({"buildID": build.id, "tags": tags}, 201)


async def remove_tags(request: Control) -> None:
    given = _read(request, _Removal)
    if records.DEFAULT_TAG in (tags := records.checked_tags(given.tags)):
        raise InvalidArgumentException(
            "The tag `default` can't be removed", "move it, or delete the template"
        )
    async with request.host.templates.changing(given.name) as template:
        for tag in tags:
            template.tags.pop(tag, None)
    request.host.tasks.spawn(storage.trim(request.host))
    request.reply(None, 204)


async def list_tags(request: Control) -> None:
    tags = (await _named(request)).tags.items()
    request.reply(
        [{"tag": name, "buildID": tag.build, "createdAt": tag.since.isoformat()} for name, tag in tags]
    )


_ONE, _BUILD = "/templates/(?P<id>[^/]+)", "/builds/(?P<build>[^/]+)"
_ROUTES: dict[str, dict[str, Action]] = {
    "(?:/v2)?/templates": {"GET": list_templates},
    "/v3/templates": {"POST": request_build},
    "/templates/tags": {"POST": assign_tags, "DELETE": remove_tags},
    "/templates/aliases/(?P<id>[^/]+)": {"GET": find_name},
    f"(?:/v2)?{_ONE}": {"GET": get_template, "DELETE": delete_template, "PATCH": publish},
    f"{_ONE}/tags": {"GET": list_tags},
    f"{_ONE}/files/(?P<digest>{DIGEST})": {"GET": upload_address},
    f"{_ONE}/builds": {"GET": list_builds},
    f"/v2{_ONE}{_BUILD}": {"POST": start_build},
    f"{_ONE}{_BUILD}/status": {"GET": build_status},
    f"{_ONE}{_BUILD}/logs": {"GET": build_logs},
}
RULES: list[Any] = [
    (f"/template-files/(?P<digest>{DIGEST})/(?P<expiry>[0-9]{{1,12}})", Upload),
    *((path, Control, {"actions": actions}) for path, actions in _ROUTES.items()),
]
