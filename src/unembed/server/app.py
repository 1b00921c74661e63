"""The server's routes."""

import asyncio
import json
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from unembed.api.model import Model
from unembed.chat.messages import conversation
from unembed.loaded_model import GenerationRequest
from unembed.server.completion import Completion, generation_requests
from unembed.server.connections import CLIENT_TIMEOUT_SECONDS
from unembed.server.engine_thread import EngineThread
from unembed.server.errors import ApiError, api_error_for, json_response
from unembed.server.parameters import Parameters, parse_messages, parse_parameters, parse_settings
from unembed.server.responding import Reply, ReplySender, client_gone
from unembed.server.responses.output import ResponseBuilder
from unembed.server.responses.request import parse_request
from unembed.server.responses.store import ResponseStore
from unembed.settings.call import CONSTRAINTS, Settings

MAX_BODY_BYTES = 4 << 20
MAX_QUEUED_SEQUENCES = 512  # running or waiting
_LARGE_CONSTRAINT_CHARACTERS = 10_000
type Handler = Callable[[Request], Awaitable[Response]]
type ReplyMaker = Callable[[list[GenerationRequest]], Reply]


async def json_body(request: Request) -> dict[str, Any]:
    data = bytearray()
    try:
        async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
            async for part in request.stream():
                data += part
                if len(data) > MAX_BODY_BYTES:
                    raise ApiError(f"The body is over the limit of {MAX_BODY_BYTES:,} bytes.", status=413)
        body = json.loads(data)
    except (TimeoutError, ClientDisconnect) as error:
        raise ApiError(f"The body didn't arrive within {CLIENT_TIMEOUT_SECONDS} seconds.", status=408) from error
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The body is not valid JSON ({error}).") from error
    if not isinstance(body, dict):
        raise ApiError("The body must be a JSON object.")
    return body


class Service:
    """Handles the routes for one model. `aliases` are other names for it, and requests override the `defaults`."""

    def __init__(self, model: Model, aliases: list[str], defaults: dict[str, Any]) -> None:
        self._model = model
        names = [model.name, *aliases]
        self._names = (*names, *(name.removeprefix("ollama:") for name in names))  # as Ollama's clients ask for it
        self._defaults = defaults
        self._engine_thread = EngineThread(model.engine)
        self._compiler = ThreadPoolExecutor(1)
        self._queued = 0
        self._store = ResponseStore()
        self._card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "unembed"}
        self._card["max_model_len"] = model.max_positions

    def _check_name(self, name: object) -> None:
        if name not in (None, "", *self._names) and "*" not in self._names:
            advice = "Ask for that, or start the server with --alias '*' to accept any name."
            raise ApiError(f"This server runs only {self._model.name!r}. {advice}", "model", 404, "model_not_found")

    async def _body(self, request: Request) -> dict[str, Any]:
        body = await json_body(request)
        self._check_name(body.get("model"))
        return body

    async def health(self, request: Request) -> Response:
        return json_response({"status": "ok", "queued": self._queued})

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        self._check_name(request.path_params["name"])
        return json_response(self._card)

    async def _prepare(self, parameters: Parameters, make_reply: ReplyMaker, request: Request) -> Reply:
        """Start the reply on a thread. Large constraints compile one at a time, so they can't take all threads."""
        constraint_size = sum(len(str(parameters.settings.get(name, ""))) for name in (*CONSTRAINTS, "tools"))
        threads = self._compiler if constraint_size > _LARGE_CONSTRAINT_CHARACTERS else None
        is_gone = threading.Event()
        watching = asyncio.create_task(client_gone(request.receive))
        watching.add_done_callback(lambda _: is_gone.set())
        try:
            return await asyncio.get_running_loop().run_in_executor(
                threads, lambda: make_reply(generation_requests(self._model, parameters, self._defaults, is_gone))
            )
        finally:
            watching.cancel()

    async def _generate(self, parameters: Parameters, make_reply: ReplyMaker, request: Request) -> Response:
        texts = parameters.n * len(parameters.prompts)
        if self._queued + texts > MAX_QUEUED_SEQUENCES:
            raise ApiError(f"The queue is at its limit of {MAX_QUEUED_SEQUENCES} texts. Try again shortly.", status=429)

        def leave_the_queue() -> None:
            self._queued -= texts

        self._queued += texts
        try:
            reply = await self._prepare(parameters, make_reply, request)
        except BaseException:
            leave_the_queue()
            raise
        return ReplySender(reply, parameters.stream, self._engine_thread, leave_the_queue)

    async def complete(self, is_chat: bool, request: Request) -> Response:
        parameters = parse_parameters(await self._body(request), is_chat)
        return await self._generate(parameters, partial(Completion, self._model, parameters), request)

    async def respond(self, request: Request) -> Response:
        asked = parse_request(await self._body(request), self._store)
        return await self._generate(asked.parameters, partial(ResponseBuilder, asked, self._store), request)

    async def stored_response(self, request: Request) -> Response:
        if request.query_params.get("stream") == "true":
            raise ApiError("A stored response can't be streamed.", "stream")
        return json_response(self._store.get(request.path_params["id"]).response)

    async def delete_response(self, request: Request) -> Response:
        self._store.delete(request.path_params["id"])
        return json_response({"id": request.path_params["id"], "object": "response", "deleted": True})

    def _ids_of(self, body: dict[str, Any]) -> list[int]:
        prompts = self._model.prompts
        if body.get("messages") is not None:
            settings = Settings(**parse_settings({"tools": body.get("tools")}))
            return prompts.chat.prompt_for_turn(conversation(parse_messages(body["messages"]), None), settings).ids
        if not isinstance(body.get("prompt"), str):
            raise ApiError("Give a `prompt` that is a string, or `messages`.", "prompt")
        ids = self._model.tokenizer.encode(body["prompt"])
        if body.get("add_special_tokens") is False:
            return ids
        return prompts.with_bos(ids, None, prompts.tokenizer.added_bos_ids)

    async def tokenize(self, request: Request) -> Response:
        body = await self._body(request)
        ids = await asyncio.to_thread(self._ids_of, body)
        result: dict[str, Any] = {"count": len(ids), "max_model_len": self._model.max_positions, "tokens": ids}
        if body.get("return_token_strs"):
            result["token_strs"] = [self._model.tokenizer.piece(token).text for token in ids]
        return json_response(result)

    async def detokenize(self, request: Request) -> Response:
        ids, tokenizer = (await self._body(request)).get("tokens"), self._model.tokenizer
        if not isinstance(ids, list) or not all(type(token) is int and 0 <= token < tokenizer.size for token in ids):
            raise ApiError(f"`tokens` must be a list of ids from 0 to {tokenizer.size - 1}.", "tokens")
        text = (await asyncio.to_thread(tokenizer.token_bytes.bytes_of, ids)).decode(errors="replace")
        return json_response({"prompt": text.removeprefix(" ") if tokenizer.adds_space else text})


def api_route(method: str, path: str, handler: Handler) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            return await handler(request)
        except Exception as error:
            return api_error_for(error).response()

    return Route(path, endpoint, methods=[method])


def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return ApiError(f"{error.detail}: {request.method} {request.url.path[:100]}.", status=error.status_code).response()


def application(
    model: Model, aliases: list[str], defaults: dict[str, Any], origins: list[str], page: Sequence[Route] = ()
) -> Starlette:
    service = Service(model, aliases, defaults)
    routes = [
        api_route("POST", "/v1/completions", partial(service.complete, False)),
        api_route("POST", "/v1/chat/completions", partial(service.complete, True)),
        api_route("POST", "/v1/responses", service.respond),
        api_route("GET", "/v1/responses/{id}", service.stored_response),
        api_route("DELETE", "/v1/responses/{id}", service.delete_response),
        api_route("GET", "/health", service.health),
        api_route("GET", "/v1/models", service.models),
        api_route("GET", "/v1/models/{name:path}", service.model),
        api_route("POST", "/tokenize", service.tokenize),
        api_route("POST", "/detokenize", service.detokenize),
        *page,
    ]
    methods = ["GET", "POST", "DELETE"]
    cors = Middleware(CORSMiddleware, allow_origins=origins, allow_methods=methods, allow_headers=["*"])
    return Starlette(routes=routes, middleware=[cors] if origins else [], exception_handlers={HTTPException: _no_route})
