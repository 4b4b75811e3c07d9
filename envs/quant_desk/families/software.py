"""Software: logs, expressions and JSON."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from envs.quant_desk.families.family import INT_GRADER, Domain, Problem
from envs.quant_desk.families.formatting import format_lines, format_time
from envs.quant_desk.families.seeded_random import SeededRandom

domain = Domain("software")

LOG_LINES = 20
ROUTES = ("/", "/cart", "/login", "/search", "/items", "/status", "/checkout", "/help")
SERVER_ERRORS, OTHER_STATUSES = (500, 502, 503, 504), (200, 200, 200, 201, 301, 304, 400, 403, 404)
EVENTS = ("cache refreshed", "job started", "job finished", "retry queued", "socket closed", "slow query")
LABELS = ("amber", "birch", "cedar", "delta", "ember", "flint", "grove", "heron", "iris", "jade", "kite", "lotus")


def count_server_errors(statuses: Iterable[int]) -> int:
    return sum(500 <= status <= 599 for status in statuses)


def count_clients(addresses: Iterable[str]) -> int:
    return len(set(addresses))


def evaluate_expression(bits: str, largest_of: Sequence[int], smallest_of: Sequence[int]) -> int:
    return int(bits, 2) + max(largest_of) * min(smallest_of)


def apply_json_edits(document: dict[str, Any], edits: Iterable[tuple[str, str, Any]]) -> str:
    """Return `document` as compact JSON after `edits`, which are (set | append | delete, key, value)."""
    result = dict(document)
    for operation, key, value in edits:
        if operation == "delete":
            del result[key]
        else:
            result[key] = [*result[key], value] if operation == "append" else value
    return json.dumps(result, sort_keys=True, separators=(",", ":"))


def count_ipv4(tokens: Iterable[str]) -> int:
    dotted = (token for token in tokens if re.fullmatch(r"\d+(\.\d+){3}", token))
    return sum(all(int(part) <= 255 for part in token.split(".")) for token in dotted)


def count_errors(levels: Iterable[str]) -> int:
    return sum(level == "ERROR" for level in levels)


def _draw_address(rng: SeededRandom) -> str:
    return f"10.{rng.draw_int(0, 9)}.{rng.draw_int(0, 40)}.{rng.draw_int(1, 254)}"


def _draw_access_log(rng: SeededRandom, addresses: Iterable[str], statuses: Iterable[int]) -> str:
    return "Requests to a web server (client, method, path, status, bytes):" + format_lines(
        f"{address} {rng.draw_item(('GET', 'GET', 'POST'))} {rng.draw_item(ROUTES)} {status} {rng.draw_int(100, 999)}"
        for address, status in zip(addresses, statuses, strict=True)
    )


@domain.register_family("se-log-5xx", "easy", INT_GRADER)
def _generate_server_errors_problem(rng: SeededRandom) -> Problem:
    statuses = [rng.draw_item(SERVER_ERRORS if failed else OTHER_STATUSES) for failed in rng.draw_flags(LOG_LINES)]
    log = _draw_access_log(rng, [_draw_address(rng) for _ in statuses], statuses)
    return f"{log}Count the requests that got a 5xx status.", count_server_errors(statuses)


@domain.register_family("se-log-uniq-ip", "medium", INT_GRADER)
def _generate_clients_problem(rng: SeededRandom) -> Problem:
    clients = [_draw_address(rng) for _ in range(rng.draw_int(2, LOG_LINES))]
    addresses = rng.draw_sample(clients + [rng.draw_item(clients) for _ in range(LOG_LINES - len(clients))], LOG_LINES)
    log = _draw_access_log(rng, addresses, [rng.draw_item(OTHER_STATUSES + SERVER_ERRORS) for _ in addresses])
    return f"{log}Count the different client addresses.", count_clients(addresses)


@domain.register_family("se-pyexpr", "easy", INT_GRADER)
def _generate_expression_problem(rng: SeededRandom) -> Problem:
    bits = f"{rng.draw_int(16, 255):b}"
    largest_of, smallest_of = tuple(rng.draw_sample(range(1, 16), 3)), tuple(rng.draw_sample(range(2, 16), 2))
    code = f"print(int('{bits}', 2) + max{largest_of} * min{smallest_of})"
    question = f"A Python 3 script has one line:\n{code}\nWhat does it print?"
    return question, evaluate_expression(bits, largest_of, smallest_of)


@domain.register_family("se-json-patch", "medium", {"type": "json_fields"})
def _generate_json_patch_problem(rng: SeededRandom) -> Problem:
    changed_key, unchanged_key = rng.draw_sample(("limit", "port", "quota", "retries", "size", "weight"), 2)
    name_key, added_key = rng.draw_sample(("cluster", "host", "project", "queue", "region", "team"), 2)
    flag_key, list_key = rng.draw_item(("debug", "enabled", "locked")), rng.draw_item(("groups", "labels", "zones"))
    name, new_name, first, second, third = rng.draw_sample(LABELS, 5)
    document = {
        changed_key: rng.draw_int(1, 99),
        flag_key: rng.draw_bool(0.5),
        unchanged_key: rng.draw_int(100, 999),
        list_key: [first, second],
        name_key: name,
    }
    edits = [("set", changed_key, rng.draw_int(100, 999)), ("delete", flag_key, None), ("append", list_key, third)]
    edits = rng.draw_sample([*edits, ("set", added_key, new_name)], 4)
    templates = {"set": 'give "{}" the value {}', "delete": 'delete "{}"', "append": 'extend "{}" with a last item {}'}
    steps = format_lines("- " + templates[operation].format(key, json.dumps(value)) for operation, key, value in edits)
    question = f"A service has these settings:\n{json.dumps(document)}\nMake these edits:{steps}"
    question += "Write the new settings as JSON, escaped to fit in the answer string."
    return question, apply_json_edits(document, edits)


def _draw_invalid_address(rng: SeededRandom) -> str:
    parts = _draw_address(rng).split(".")
    too_large = [*parts[:2], *rng.draw_sample((parts[3], str(rng.draw_int(256, 399))), 2)]
    too_long = [*parts, str(rng.draw_int(1, 9))]
    return rng.draw_item((".".join(parts[:3]), ".".join(too_large), ".".join(too_long), f"fe80::{parts[3]}"))


@domain.register_family("se-ipv4-count", "medium", INT_GRADER)
def _generate_ipv4_count_problem(rng: SeededRandom) -> Problem:
    tokens = [_draw_address(rng) if is_valid else _draw_invalid_address(rng) for is_valid in rng.draw_flags(16)]
    rules = format_lines(f"{rng.draw_item(('accept', 'drop', 'trace', 'relay', 'limit'))} {token}" for token in tokens)
    question = "Count the lines whose target is a valid IPv4 address: four numbers from 0 to 255, joined by dots."
    return f"Unchecked filter rules (action, target):{rules}{question}", count_ipv4(tokens)


@domain.register_family("se-log-errors", "easy", INT_GRADER)
def _generate_log_errors_problem(rng: SeededRandom) -> Problem:
    levels = ["ERROR" if failed else rng.draw_item(("DEBUG", "INFO", "WARN")) for failed in rng.draw_flags(LOG_LINES)]
    times = sorted(rng.draw_int(0, 1439) for _ in levels)
    log = format_lines(
        f"{format_time(time)} [{level}] {rng.draw_item(EVENTS)}" for time, level in zip(times, levels, strict=True)
    )
    return f"A service wrote this log:{log}Count the entries at level ERROR.", count_errors(levels)
