"""The HTTP and WebSocket routes of the Quant Desk OpenEnv server."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, WebSocket, WebSocketDisconnect
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic_core import to_json
from starlette.requests import ClientDisconnect

from envs.quant_desk.server import schemas
from envs.quant_desk.server.catalog import RequestError, TaskCatalog, build_task_entry
from envs.quant_desk.server.session import Session, handle_rpc, summarize_errors
from envs.tasks import Task

NAME = "quant_desk"
DESCRIPTION = "Read a short brief, work out one value, and answer with it."
PROTOCOL_VERSION = "1.0.0"
"""The version of the OpenAPI document, which `openenv validate` reads as the protocol version."""
MAX_BYTES = 2**20
"""The maximum size of a request or message."""


def create_app(tasks: Iterable[Task], attempts: int = 3) -> FastAPI:
    """Return the app that serves `tasks`. Raise `InputError` if there are none, or if one has no gold."""
    catalog = TaskCatalog(tasks)
    # The pages that render OpenAPI load their scripts from a CDN.
    app = FastAPI(
        title="Quant Desk",
        description=f"{DESCRIPTION} Episodes run over the WebSocket /ws.",
        version=PROTOCOL_VERSION,
        docs_url=None,
        redoc_url=None,
        responses={400: {"description": "Cannot be executed"}, 404: {"description": "No such task or split"}},
    )
    for router in (_create_episode_router(catalog, attempts), _create_metadata_router(), _create_task_router(catalog)):
        app.include_router(router)

    @app.exception_handler(RequestError)
    async def handle_request_error(_: Request, error: RequestError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, error.status)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: Request, error: RequestValidationError) -> JSONResponse:
        return JSONResponse({"detail": summarize_errors(error.errors())}, 422)

    return app


def _create_episode_router(catalog: TaskCatalog, attempts: int) -> APIRouter:
    router = APIRouter()

    @router.websocket("/ws")
    async def serve_websocket(websocket: WebSocket) -> None:
        session = Session(catalog, attempts)
        with suppress(WebSocketDisconnect):
            await websocket.accept()
            while (event := await websocket.receive())["type"] == "websocket.receive":
                response = await session.handle_frame(event.get("text") or event.get("bytes") or "")
                if response is None:
                    await websocket.close()
                    break
                await websocket.send_text(to_json(response).decode())
                # Nothing above yields while messages are queued, so a pipelining client would starve the others.
                await asyncio.sleep(0)

    @router.post("/reset", response_model_exclude_unset=True)
    async def reset_episode(request: schemas.ResetRequest | None = None) -> schemas.ObservationResponse:
        """Return a task. HTTP is stateless, so pass the `task_id` in the response's metadata to /step."""
        return Session(catalog, attempts).reset(request or schemas.ResetRequest())

    @router.post("/step", response_model_exclude_unset=True)
    async def grade_attempt(request: schemas.StepRequest) -> schemas.ObservationResponse:
        """Run a one-attempt episode of the task that the request selects."""
        if request.task_id is None and request.index is None and request.seed is None:
            raise RequestError("HTTP is stateless. Select the task with task_id, index or seed, or use /ws.")
        session = Session(catalog, attempts=1)
        session.reset(request)
        return await session.step(request.action)

    @router.get("/state")
    async def get_state() -> schemas.State:
        """Return the state before a reset, since HTTP is stateless."""
        return schemas.State()

    return router


def _create_metadata_router() -> APIRouter:
    router = APIRouter()
    metadata = {"name": NAME, "description": DESCRIPTION, "version": version("rollout-service")}
    json_schemas = {
        "action": schemas.Action.model_json_schema(),
        "observation": schemas.Observation.model_json_schema(),
        "state": schemas.State.model_json_schema(),
    }

    @router.get("/health")
    async def get_health() -> dict[str, str]:
        return {"status": "healthy"}

    @router.get("/metadata")
    async def get_metadata() -> dict[str, str]:
        return metadata

    @router.get("/schema")
    async def get_schemas() -> dict[str, Any]:
        return json_schemas

    @router.get("/list_environments")
    async def list_environments() -> list[str]:
        return [NAME]

    @router.post("/mcp")
    async def handle_mcp(request: Request) -> dict[str, Any]:
        """Handle a JSON-RPC request. The list of tools is empty."""
        try:
            return handle_rpc(await request.body())
        except ClientDisconnect:
            raise RequestError("The client disconnected before it sent the complete request.") from None

    return router


async def _check_env_name(env_name: str) -> None:
    if env_name.lower() != NAME:
        raise RequestError(f"There is no environment {env_name!r:.60}. This server has {NAME}.", 404)


def _create_task_router(catalog: TaskCatalog) -> APIRouter:
    router = APIRouter(prefix="/{env_name}", dependencies=[Depends(_check_env_name)])

    @router.get("/splits")
    async def list_splits() -> list[dict[str, str]]:
        return [{"name": name, "type": name if name in ("train", "test") else "validation"} for name in catalog.splits]

    # These two lists may be long. FastAPI runs synchronous routes on a thread, so they do not block the event loop.
    @router.post("/tasks")
    def list_tasks(request: schemas.SplitRequest) -> dict[str, list[schemas.TaskEntry] | str]:
        return {"tasks": [build_task_entry(task) for task in catalog.get_split(request.split)], "env_name": NAME}

    @router.post("/task_range")
    def list_task_range(request: schemas.TaskRangeRequest) -> dict[str, list[schemas.TaskEntry]]:
        """Return the tasks from `start` to `stop`, with Python's slice semantics."""
        tasks = catalog.get_split(request.split)[request.start : request.stop]
        return {"tasks": [build_task_entry(task) for task in tasks]}

    @router.post("/num_tasks")
    async def count_tasks(request: schemas.SplitRequest) -> dict[str, int]:
        return {"num_tasks": len(catalog.get_split(request.split))}

    @router.post("/task")
    async def get_task(request: schemas.TaskIndexRequest) -> dict[str, schemas.TaskEntry]:
        return {"task": build_task_entry(catalog.get_task(request.split, request.index))}

    return router
