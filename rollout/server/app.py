"""The HTTP API."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect
from starlette.routing import Route
from starlette.types import ASGIApp

from envs.errors import InputError, RolloutError, format_validation_errors
from envs.support.auth import TOKEN_VARIABLE
from envs.support.json_io import parse_json
from envs.tasks import Task
from rollout.server import schemas
from rollout.server.agent_api import AGENT_PATH_PREFIX, AgentApi
from rollout.server.event_queue import GroupEventQueue
from rollout.server.remote_groups import RemoteGroups
from rollout.server.submissions import SubmissionParser
from rollout.service import RolloutService

MAX_JSON_BYTES, MAX_UPLOAD_BYTES = 16 * 2**20, 4 * 2**30
"""The body size limits. An upload may be larger because it is streamed to disk."""
_UPLOAD_IDLE_TIMEOUT_SECONDS = 60
_BINARY_BODY_SCHEMA = {
    "required": True,
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
}


def make_app(service: RolloutService, tasks: Sequence[Task], allowed_directories: Sequence[Path]) -> ASGIApp:
    """Build the app for `serve_app`. Weights may load only from `allowed_directories`, which must be resolved."""
    settings, queue, parser = service.settings, GroupEventQueue(service), SubmissionParser(service.settings, tasks)
    remote_groups, update_lock = RemoteGroups(service, queue), asyncio.Lock()

    @asynccontextmanager
    async def run_collector(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
        collector = asyncio.create_task(queue.collect_results())
        yield {"collector": collector}
        collector.cancel()

    api = FastAPI(
        title="rollout-service",
        docs_url=None,
        redoc_url=None,
        lifespan=run_collector,
        responses={"4XX": {"model": schemas.ErrorResponse}, 503: {"model": schemas.ErrorResponse}},
        exception_handlers=dict.fromkeys([RolloutError, RequestValidationError], _handle_error),
    )
    api.router.route_class = _StrictRoute
    api.routes.append(Route(f"{AGENT_PATH_PREFIX}{{path:path}}", AgentApi(remote_groups.sessions)))

    @api.get("/tasks", response_model=list[schemas.TaskSummary])
    def list_tasks(offset: Annotated[int, Query(ge=0)] = 0) -> Any:
        """List up to 1,000 of the tasks loaded at startup, from `offset`, without their golds."""
        return tasks[offset : offset + 1000]

    @api.post("/groups", status_code=202)
    async def submit_groups(submission: schemas.Submission) -> schemas.GroupIds:
        """Queue one group per task, atomically."""
        service.check_health()
        queue.submit_groups(groups := await asyncio.to_thread(parser.parse_submission, submission))
        return schemas.GroupIds(ids=[group.spec.id for group in groups])

    @api.post("/groups/open")
    async def open_group(group: schemas.OpenRequest, request: Request) -> list[schemas.EpisodeAccess]:
        """Open a group for agents that run elsewhere, and return the URLs and the key of each episode.

        With its key, an agent calls `/v1/chat/completions`, `/v1/responses` or `/v1/messages`, whose schemas are
        OpenAI's and Anthropic's.
        """
        if not request.auth:
            reason = "without one, an agent could read the events and set its own reward"
            raise HTTPException(403, f"To open a group, start the server with a token in {TOKEN_VARIABLE}: {reason}.")
        service.check_health()
        url = str(request.base_url).removesuffix("/")
        urls = {"base_url": f"{url}/v1", "anthropic_base_url": url}
        return [
            schemas.EpisodeAccess(group_id=group.id, index=index, api_key=api_key, **urls)
            for index, api_key in enumerate(remote_groups.open_group(group))
        ]

    @api.post("/episodes/finish")
    async def finish_episode(episode: schemas.FinishRequest) -> schemas.EpisodeId:
        """End an open episode with its reward. Finishing a group's last episode queues the group's event."""
        remote_groups.finish_episode(episode)
        return schemas.EpisodeId(group_id=episode.group_id, index=episode.index)

    @api.post("/groups/cancel")
    async def cancel_groups(groups: schemas.GroupIds) -> schemas.GroupIds:
        """Cancel the groups that are queued, running or open, and return their ids."""
        return schemas.GroupIds(ids=sorted(queue.cancel_groups(groups.ids) + remote_groups.cancel_groups(groups.ids)))

    @api.get("/events", response_model=schemas.EventPage)
    async def read_events(
        cursor: Annotated[str | None, Query(pattern=r"^[0-9a-f]{12}-[0-9]{1,18}$")] = None,
        wait: Annotated[float, Query(ge=0, le=60)] = 0,
    ) -> Response:
        """Acknowledge the events up to `cursor` and return the next ones, waiting up to `wait` seconds for one."""
        return Response(await queue.read_page(cursor, wait), media_type="application/json")

    @api.get("/policy")
    async def get_policy() -> schemas.PolicyInfo:
        """Return the model, the sampling temperature and the policy version."""
        temperature = settings.sampling.temperature
        return schemas.PolicyInfo(
            model=settings.policy.resolve_model_path().model, temperature=temperature, version=service.version
        )

    @asynccontextmanager
    async def lock_weight_update() -> AsyncIterator[None]:
        if settings.policy.is_endpoint:
            raise InputError("Weights cannot be updated when the policy is an endpoint (policy.base_url).")
        if update_lock.locked():
            raise HTTPException(429, "Another weight update is in progress.", {"Retry-After": "1"})
        async with update_lock:
            yield

    def load_weights(path: Path, directories: Sequence[Path]) -> None:
        from rollout.server.weight_files import read_weights  # Deferred, since it imports torch.

        service.update_weights(read_weights(path, directories, settings.policy))

    @api.post("/weights")
    async def update_weights(files: schemas.WeightFiles) -> schemas.PolicyInfo:
        """Load the next policy version from files on the server. A rejected request leaves the weights unchanged."""
        async with lock_weight_update():
            await asyncio.to_thread(load_weights, Path(files.path), allowed_directories)
            return await get_policy()

    @api.put("/weights", openapi_extra={"requestBody": _BINARY_BODY_SCHEMA})
    async def upload_weights(request: Request) -> schemas.PolicyInfo:
        """Load the next policy version from the body, which is one safetensors file."""
        async with lock_weight_update():
            with tempfile.TemporaryDirectory(prefix="rollout-upload-") as name:
                directory = Path(name).resolve()
                await _save_upload(request, file := directory / "upload.safetensors")
                await asyncio.to_thread(load_weights, file, [directory])
            return await get_policy()

    @api.get("/health")
    async def check_health(request: Request) -> dict[str, str]:
        """Return 503 after a permanent failure. This route needs no token, so only a submission reports the cause."""
        try:
            service.check_health()
        except RolloutError:
            raise HTTPException(503, "The service has failed.") from None
        if request.state.collector.done():
            raise HTTPException(503, "The event stream has stopped.")
        return {"status": "healthy"}

    @api.get("/metrics", response_class=Response)
    async def get_metrics() -> Response:
        """Return the metrics in Prometheus's text format."""
        return Response(generate_latest(queue.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return api


async def _save_upload(request: Request, path: Path) -> None:
    chunks = request.stream()
    try:
        with path.open("wb") as file:
            while chunk := await asyncio.wait_for(anext(chunks), _UPLOAD_IDLE_TIMEOUT_SECONDS):
                await asyncio.to_thread(file.write, chunk)
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, "The upload timed out or was disconnected before it completed.") from None
    except OSError as error:
        raise RolloutError(f"The upload cannot be stored: {error.strerror}.") from None


async def _handle_error(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = InputError(f"{format_validation_errors(error.errors()[:1])}.")
    detail = str(error).encode(errors="replace").decode()
    return JSONResponse({"detail": detail}, 422 if isinstance(error, InputError) else 503)


class _StrictRequest(Request):
    async def json(self) -> Any:
        """Parse the body like a task file: a gold of 2.70 keeps its digits, and a duplicate key is an error."""
        try:
            return await asyncio.to_thread(parse_json, (await self.body()).decode())
        except ValueError as error:
            raise HTTPException(422, f"body: {error}") from None


class _StrictRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Any]:
        handler = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            try:
                return await handler(_StrictRequest(request.scope, request.receive))
            except asyncio.CancelledError:  # On Ctrl-C, uvicorn would print a traceback for each waiting reader.
                raise HTTPException(503, "The server is stopping.") from None

        return handle_request
