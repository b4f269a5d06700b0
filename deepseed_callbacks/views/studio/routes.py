"""The planner over HTTP."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from werkzeug.exceptions import BadRequest, MethodNotAllowed, NotFound, RequestEntityTooLarge, TooManyRequests
from werkzeug.wrappers import Request

from ...core.suggest import suggest
from ...planner import EXAMPLES, PlanError, catalogue, normalise, plan
from ...runs.parsing import MOST_DEPTH, too_deep
from ..theme import THEMES
from .editing import check_fields, edit
from .offline import Config, config_of_run, offline
from .page import studio_page
from .searching import search, search_table

MOST_BYTES = 32 << 10
_MOST_SEARCHES = 2  # at a time: each can keep a core busy for seconds

_searches = threading.BoundedSemaphore(_MOST_SEARCHES)


def answer(request: Request, meta_of: Callable[[str], Mapping[str, Any]]) -> dict[str, Any]:
    """The reply to one of the studio's routes. ``meta_of`` takes a run's name."""
    route = request.path.removeprefix("/api/")
    methods = ("GET", "HEAD", "POST") if route in ("evaluate", "search") else ("GET", "HEAD")
    if request.method not in methods:
        raise MethodNotAllowed(description=f"{request.path} takes {' or '.join(sorted({*methods} - {'HEAD'}))}.")
    if route == "meta":
        return {**catalogue(), "examples": [{"name": name, "title": _title(name)} for name in EXAMPLES]}
    if route.startswith("config/"):
        return _example(route.removeprefix("config/"))
    asked = _question(request)
    try:
        if route == "evaluate":
            return plan(offline(asked)).to_dict()
        if route == "plan":
            return _page(asked, meta_of)
        with _turn_to_search():
            if route == "plan-search":
                return search_table(offline(asked.get("config")), asked.get("limits"))
            if "config" not in asked:
                raise BadRequest('The search needs {"config": {...}}, with any options beside "config".')
            return {"plans": search(offline(asked.pop("config")), asked)}
    except PlanError as error:
        raise BadRequest(str(error)) from None


def _question(request: Request) -> dict[str, Any]:
    """The JSON object in the body, or in ``ask`` for a way in that passes no POST."""
    too_large = RequestEntityTooLarge(f"A request to the planner is limited to {MOST_BYTES:,} bytes.")
    if (request.content_length or 0) > MOST_BYTES:
        raise too_large
    text = request.stream.read(MOST_BYTES + 1) if request.method == "POST" else request.args.get("ask", "").encode()
    if len(text) > MOST_BYTES:
        raise too_large
    if not text.strip():
        raise BadRequest("Send a JSON object as the body of a POST, or as the parameter `ask` of a GET.")
    if too_deep(text):
        raise BadRequest(f"The request is nested more than {MOST_DEPTH} deep, which is the limit.")
    try:
        asked = json.loads(text.decode("utf-8-sig"), parse_constant=str)
    except ValueError as error:
        raise BadRequest(f"The request is not JSON: {error}.") from None
    if not isinstance(asked, dict):
        raise BadRequest("The request must be a JSON object.")
    return asked


def _page(asked: Mapping[str, Any], meta_of: Callable[[str], Mapping[str, Any]]) -> dict[str, Any]:
    if "example" in asked:
        config = _example(str(asked["example"]))
    elif "run" in asked:
        config = config_of_run(meta_of(str(asked["run"])))
    else:
        config = offline(asked.get("config"))
    config, notices = edit(config, check_fields(asked.get("changes", {})))
    return studio_page(config, notices, THEMES.get(str(asked.get("theme")), THEMES["light"]))


def _example(name: str) -> Config:
    if name not in EXAMPLES:
        raise NotFound(f"There is no example named {name!r:.60}. {suggest(name[:60], EXAMPLES)}")
    return EXAMPLES[name]


def _title(example: str) -> str:
    whole = normalise(EXAMPLES[example])
    hardware, model = whole["hardware"], whole["model"]
    how = " LoRA" * bool(model["lora"]) + ", offloaded," * whole["optimizer"]["offload"]
    return f"{model['name']}{how} on {hardware['num_devices']:,} × {hardware['device'].removesuffix('-SXM')}"


@contextmanager
def _turn_to_search() -> Iterator[None]:
    if not _searches.acquire(blocking=False):
        raise TooManyRequests(f"{_MOST_SEARCHES} searches are running, which is the limit. Try again in a moment.")
    try:
        yield
    finally:
        _searches.release()
