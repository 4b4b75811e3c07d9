"""The API's queries for a dump's tasks, its episodes, and one group."""

from typing import Annotated, Any, Literal

from fastapi import HTTPException
from pydantic import BaseModel, Field

from rollout_cli.viewer.index import SEARCH_SCOPES, EpisodeIndex
from rollout_cli.viewer.rows import Count, LenientRow, SearchScope
from rollout_cli.viewer.tokens import add_token_pieces

PAGE_SIZE, GROUP_PAGE_SIZE = 50, 24
_PREVIEW_LENGTH, _MAX_PREVIEWS, _EXCERPT_CONTEXT_LENGTH = 200, 8, 24
_TASK_COLUMNS = """task, label, domain, difficulty, count(*) episodes, max(step) step, avg(reward) reward,
    avg(correct) correct, avg(first_attempt_reward) first_attempt_reward, avg(valid_rate) valid_rate, avg(turns) turns,
    avg(tokens) tokens"""
_FILTERS = {
    "task": "task = ?",
    "label": "label = ?",
    "domain": "domain = ?",
    "correct": "correct = ?",
    "from_step": "step >= ?",
    "to_step": "step <= ?",
    "min_reward": "reward >= ?",
    "max_reward": "reward <= ?",
    "stop_reason": "stop_reason = ?",
    "max_id": "episodes.rowid <= ?",
}
_LabelColumn = Literal["task", "label", "domain", "difficulty"]
_NumericColumn = Literal[
    "episodes", "step", "reward", "correct", "first_attempt_reward", "valid_rate", "turns", "tokens"
]


class _SourceQuery(BaseModel):
    run: Count = 0
    source: str = ""


class GroupQuery(_SourceQuery):
    file: str
    line: Count
    group_offset: Count | None = None
    tokens: bool = False


class ListQuery(_SourceQuery):
    task: str | None = None
    label: str | None = None
    domain: str | None = None
    correct: bool | None = None
    from_step: Count | None = None
    to_step: Count | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    stop_reason: str | None = None
    search: Annotated[str, Field(max_length=1000)] = ""
    scope: SearchScope = "completions"
    max_id: Count | None = None
    """Selects the snapshot of the index that `query_totals` reported with this value."""
    sort: Literal[_LabelColumn, _NumericColumn] = "step"
    order: Literal["asc", "desc"] = "desc"
    offset: Count = 0


class NewCountQuery(ListQuery):
    group_id: str | None = None


def list_tasks(index: EpisodeIndex, query: ListQuery) -> dict[str, Any]:
    where, parameters = _build_where_clause(index, query)
    [count] = index.run_query(f"select count(distinct task) total from episodes where {where}", parameters)
    # SQLite takes the bare columns from the row that has the maximum.
    records = index.run_query(
        f"""select {_TASK_COLUMNS}, file, byte_offset from episodes where {where} group by task
        order by {query.sort} {query.order} nulls last, task limit {PAGE_SIZE} offset {query.offset}""",
        parameters,
    )
    for record in records:
        record["prompt"] = index.read_row(record).prompt_text[:_PREVIEW_LENGTH]
    return _build_list_page(index, query, count["total"], records)


def list_episodes(index: EpisodeIndex, query: ListQuery) -> dict[str, Any]:
    where, parameters = _build_where_clause(index, query)
    [count] = index.run_query(f"select count(*) total from episodes where {where}", parameters)
    records = index.run_query(
        f"""select *, 1 episodes from episodes where {where}
        order by {query.sort} {query.order} nulls last, file, line limit {PAGE_SIZE} offset {query.offset}""",
        parameters,
    )
    for record in records:
        row = index.read_row(record)
        record["prompt"] = row.prompt_text[:_PREVIEW_LENGTH]
        if query.search:
            record["excerpt"] = _extract_excerpt(row, query)
        else:
            completions = row.list_completions()[:_MAX_PREVIEWS]
            record["completions"] = [(message.text or message.full_text)[:_PREVIEW_LENGTH] for message in completions]
    return _build_list_page(index, query, count["total"], records)


def count_new_episodes(index: EpisodeIndex, query: NewCountQuery) -> dict[str, int]:
    """Return the number of episodes after `query.max_id` that match `query`, and that are in `query.group_id`."""
    where, parameters = _build_where_clause(index, query.model_copy(update={"max_id": None}))
    return index.run_query(
        f"""select count(*) filter (where {where}) matching, count(*) filter (where group_id = ?) in_group
        from episodes where rowid > ?""",
        [*parameters, query.group_id, query.max_id],
    )[0]


def read_group_page(index: EpisodeIndex, file: str, line: int, offset: int | None, *, tokens: bool) -> dict[str, Any]:
    """Return the page at `offset` (by default the one with `file`:`line`) of that episode's group, best first."""
    group = index.run_query(
        """select * from episodes where group_id = (select group_id from episodes where file = ? and line = ?)
        order by reward desc, first_attempt_reward desc, file, line""",
        [file, line],
    )
    if not group:
        raise HTTPException(404, f"There is no episode at {file:.200}:{line}.")
    if offset is None:
        rank = [(record["file"], record["line"]) for record in group].index((file, line))
        offset = rank - rank % GROUP_PAGE_SIZE
    check_offset("group_offset", offset, len(group))
    records = group[offset : offset + GROUP_PAGE_SIZE]
    for record in records:
        row = index.read_row(record)
        record |= {key: row.metadata.get(key) for key in ("session_id", "error", "reward_terms")}
        main_branch, *branches = row.encode_branches()
        record |= {"messages": main_branch["messages"], "branches": branches, "reply": row.agent and row.agent.reply}
    has_tokens = (index.location / "tokens").is_dir()
    if tokens and has_tokens:
        add_token_pieces(index.location, records)
    page = {"total": len(group), "page_size": GROUP_PAGE_SIZE, "offset": offset}
    return page | {"has_tokens": has_tokens, "rows": records}


def check_offset(name: str, offset: int, total: int) -> None:
    if offset and offset >= total:
        raise HTTPException(404, f"{name} must be less than the number of rows, {total}, got {offset}.")


def _build_list_page(index: EpisodeIndex, query: ListQuery, total: int, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the page with `rows`. For a search, add the number of matching episodes in each scope."""
    check_offset("offset", query.offset, total)
    page: dict[str, Any] = {"total": total, "page_size": PAGE_SIZE, "rows": rows}
    if query.search:
        where, parameters = _build_where_clause(index, query.model_copy(update={"search": ""}))
        columns = ", ".join(f"total({scope}) {scope}" for scope in SEARCH_SCOPES)
        sql = f"select {columns} from search_matches join episodes using (file, line) where {where}"
        [page["match_counts"]] = index.run_query(sql, parameters)
    return page


def _extract_excerpt(row: LenientRow, query: ListQuery) -> str:
    """Return the text around the first match of `query.search` in `row`."""
    for scope, text in row.iterate_texts():
        if query.scope in (scope, "anywhere") and (position := text.lower().find(query.search.lower())) >= 0:
            start = max(0, position - _EXCERPT_CONTEXT_LENGTH)
            return "…" * bool(start) + text[start : position + len(query.search) + _PREVIEW_LENGTH]
    return ""


def _build_where_clause(index: EpisodeIndex, query: ListQuery) -> tuple[str, list[Any]]:
    """Return the SQL condition for `query` and its parameters. Run the text search that the condition refers to."""
    filters = {sql: value for name, sql in _FILTERS.items() if (value := getattr(query, name)) is not None}
    conditions = ["1", *filters]
    if query.search:
        index.search_messages(query.search)
        conditions.append(
            f"(select {query.scope} from search_matches match where match.file = episodes.file "
            "and match.line = episodes.line)"
        )
    return " and ".join(conditions), list(filters.values())
