"""The viewer's static files and JSON API. Requests are handled serially, on the thread that owns the indexes."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from envs.errors import InputError
from envs.support.storage import Location, stat_files
from rollout_cli.viewer import comparison, episodes, overview
from rollout_cli.viewer.dump import IndexedDump, read_optional_manifest
from rollout_cli.viewer.episodes import GroupQuery, ListQuery, NewCountQuery
from rollout_cli.viewer.rows import Count

_EvaluationId = Annotated[str, Query(pattern=r"^[0-9]{1,6}/", description="A run's index, a slash and a source.")]
_HEADERS = {
    # The browser then blocks other hosts, inline scripts, and strings assigned as HTML.
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def make_app(*locations: Location) -> FastAPI:
    """Return the viewer for the dumps at `locations`. Raise InputError if one is not a dump."""
    dumps, app = list(map(IndexedDump, locations)), FastAPI(openapi_url=None)
    names = [dump.location.name for dump in dumps]
    names = names if len(set(names)) == len(names) else [f"{name} ({number})" for number, name in enumerate(names, 1)]

    def get_dump(run: int) -> IndexedDump:
        if run >= len(dumps):
            raise HTTPException(404, f"run must be less than the number of runs, {len(dumps)}, got {run}.")
        return dumps[run]

    @app.get("/api/run")
    async def get_run(run: Count = 0, source: str = "", known_version: str = "") -> Response:
        """Respond with the overview's data, or with null if every run is still at `known_version`."""
        index = get_dump(run).get_index(source)
        runs = [
            {"name": name, "evaluations": dump.list_sources() if dump.has_curves else [""] * bool(dump.manifest)}
            for name, dump in zip(names, dumps, strict=True)
        ]
        directories = [dump.location for dump in dumps if dump.manifest] + [index.location] * bool(source)
        version = str(hash(repr([run, source, runs, index.version, *map(stat_files, directories)])))
        if version == known_version:
            return JSONResponse(None)
        body = {"version": version, "name": names[run], "runs": runs, "sources": dumps[run].list_sources()}
        body |= overview.query_totals(index)
        if manifest := read_optional_manifest(index.location):
            settings = manifest["settings"]
            body |= {"command": manifest["command"], "model": settings["policy"]["model"]}
            body |= overview.read_failures_and_scores(index.location)
            if get_dump(run).has_curves and not source:
                body |= {"last_step": settings["steps"], **overview.read_curves(index.location)}
        return JSONResponse(body)

    @app.get("/api/tasks")
    async def get_tasks(query: Annotated[ListQuery, Query()]) -> Response:
        return JSONResponse(episodes.list_tasks(get_dump(query.run).get_index(query.source), query))

    @app.get("/api/episodes")
    async def get_episodes(query: Annotated[ListQuery, Query()]) -> Response:
        return JSONResponse(episodes.list_episodes(get_dump(query.run).get_index(query.source), query))

    @app.get("/api/new_counts")
    async def get_new_counts(query: Annotated[NewCountQuery, Query()]) -> Response:
        return JSONResponse(episodes.count_new_episodes(get_dump(query.run).get_index(query.source), query))

    @app.get("/api/group")
    async def get_group(query: Annotated[GroupQuery, Query()]) -> Any:
        index = get_dump(query.run).get_index(query.source)
        return episodes.read_group_page(index, query.file, query.line, query.group_offset, tokens=query.tokens)

    @app.get("/api/comparison")
    async def get_comparison() -> Response:
        runs: list[dict[str, Any]] = [
            {"name": name, "command": dump.manifest.get("command"), "metrics": [], "evaluations": []}
            | (overview.read_curves(dump.location) if dump.has_curves else {})
            for name, dump in zip(names, dumps, strict=True)
        ]
        settings_by_run = [read_optional_manifest(dump.location).get("settings", {}) for dump in dumps]
        return JSONResponse({"runs": runs, "settings": comparison.list_differing_settings(settings_by_run)})

    @app.get("/api/changes")
    async def get_changes(before: _EvaluationId, after: _EvaluationId, offset: Count = 0) -> Response:
        parts = (evaluation_id.split("/", 1) for evaluation_id in (before, after))
        old, new = (get_dump(int(run)).get_location(source) for run, source in parts)
        return JSONResponse(comparison.list_task_changes(old, new, offset))

    @app.middleware("http")
    async def handle_request(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
        try:
            response = await call_next(request)
        except (InputError, OSError, ValueError) as error:  # A file is corrupt, or changed while it was read.
            response = JSONResponse({"detail": str(error)}, 409)
        response.headers.update(_HEADERS)
        return response

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    return app
