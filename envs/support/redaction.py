"""Detection and masking of secrets in free-form settings and command lines, before they are stored or printed."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

REDACTED = "<redacted>"
FREE_FORM_SETTINGS = {"policy": ("extra_body", "template_args", "vllm"), "env": ("command", "mcp")}
"""The settings that may contain a secret, by section."""

_SECRET_NAME = re.compile(
    r"(secret|password|passwd|passphrase|credential|(api|access|secret|private)_?key|(api|access|auth)_?token)s?$"
    r"|(^|_)(auth|authorization|bearer|cookie|jwt|pwd|pass|sig|dsn|connection_string|key|token)$"
)
_PUBLIC_NAME = re.compile(
    r"(^|_)(cache|idempotency|routing|partition|sort|group|public|answer|content|text|input|output|reasoning)_key$"
    r"|(^|_)(bos|eos|eot|pad|unk|sep|cls|mask|stop|start|end|first|last|next|per|max|special|think|thinking"
    r"|image|video|audio)_token$|(^|_)(first|second|single|multi|one|two)_pass$"
)
_DATA_TABLES = ("properties", "$defs", "definitions", "logit_bias")
"""Tables whose keys are data, such as the field names of a JSON schema."""
_SHELL_WORD = r"""(?P<value>(?:"[^"]*"|'[^']*'|[^\s"';&|])+)"""
_TEXT_PATTERNS = [
    re.compile(r"://[^\s/:@]*:(?P<value>[^\s/]+)@"),
    re.compile(r"(?i:^|[\"':=] ?)(?:Bearer|Basic) (?P<value>[\w.~+/=-]+)(?=$|[\"'])"),
    re.compile(r"""[?&](?P<name>[\w-]+)=(?P<value>[^\s"'&#]+)"""),
    re.compile(r"""(?:^|["'])(?P<name>\w+(?:-\w+)+): ?(?P<value>[^\s"']+)(?=$|["'])"""),
    re.compile(r'"(?P<name>[\w-]+)": ?"(?P<value>[^"]+)"'),
]
"""A URL's password, an HTTP authorization, a query parameter, a header and a JSON member."""
_COMMAND_PATTERNS = [
    re.compile(rf"(?<![\w?&-])(?P<name>[\w-]+)=(?={_SHELL_WORD})"),
    re.compile(rf"(?<!\S)(?P<name>--?[\w.-]+)\s+(?!-)(?={_SHELL_WORD})"),
    *_TEXT_PATTERNS,
]
"""Also an assignment and an option. The value is in a lookahead, so that an assignment inside it is found too."""


def is_secret_name(name: str) -> bool:
    words = re.sub(r"[\W_]+", "_", re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", name)).lower().rstrip("_0123456789")
    return bool(_SECRET_NAME.search(words)) and not _PUBLIC_NAME.search(words)


class Redactor:
    """A filter that replaces secrets with `REDACTED` and collects the replaced values in `secrets`."""

    def __init__(self) -> None:
        self.secrets: list[str] = []

    def redact_value(self, value: Any, path: Sequence[str]) -> Any:
        """Return a masked copy of `value`. `path` is the setting's name, then the keys that lead to `value`."""
        if isinstance(value, Mapping):
            return {key: self.redact_value(item, (*path, str(key))) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.redact_value(item, path) for item in value]
        if value is None or isinstance(value, bool) or value in ("", "null"):
            return value
        if any(
            is_secret_name(key) and parent not in _DATA_TABLES for parent, key in zip(("", *path), path, strict=False)
        ):
            self.secrets.append(str(value).removeprefix("Bearer "))
            return REDACTED
        if not isinstance(value, str):
            return value
        with suppress(ValueError):
            if isinstance(decoded := json.loads(value), dict | list | str):
                return value if (masked := self.redact_value(decoded, path)) == decoded else json.dumps(masked)
        return self._redact_text(value, _COMMAND_PATTERNS if path[-1] in ("command", "mcp") else _TEXT_PATTERNS)

    def redact_arguments(self, arguments: Iterable[str]) -> list[str]:
        """Return the command-line `arguments` with their secrets masked."""
        result, flag = [], ""
        for argument in arguments:
            prefix, value = "", argument
            if argument.startswith("--"):
                flag, equals, value = argument.partition("=")
                prefix = flag + equals
            path = flag.removeprefix("--").lower().replace("-", "_").split(".")
            is_free_form = len(path) > 1 and path[1] in FREE_FORM_SETTINGS.get(path[0], ())
            # A flag such as --policy.api-key does not exist, and the error about it may quote its value.
            if is_free_form or (is_secret_name(path[-1]) and "columns" not in path):
                value = self.redact_value(value, [*path[:2], *flag.split(".")[2:]])
            result.append(prefix + value)
        return result

    def _redact_text(self, text: str, patterns: Iterable[re.Pattern[str]]) -> str:
        matches = [match for pattern in patterns for match in pattern.finditer(text)]
        parts, position = [], 0
        for match in sorted(matches, key=lambda match: match.start("value")):
            (start, end), secret = match.span("value"), match["value"].strip("\"'")
            is_reference = match["value"].lstrip('"').startswith("$")  # The shell expands it from the environment.
            if secret and is_secret_name(match.groupdict().get("name", "secret")) and not is_reference:
                self.secrets.append(secret)
                parts += [text[position:start], REDACTED] if start >= position else []
                position = max(position, end)
        return "".join(parts) + text[position:]


def redact_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a masked copy of the `model_dump` of a run's settings."""
    result = dict(settings)
    for section, names in FREE_FORM_SETTINGS.items():
        for name in names:
            if name in result.get(section, ()):
                result[section] = result[section] | {name: Redactor().redact_value(result[section][name], [name])}
    if tables := result.get("env", {}).get("mixture"):
        result["env"] = result["env"] | {"mixture": [redact_settings({"env": table})["env"] for table in tables]}
    return result


def drop_redacted(value: Any) -> Any:
    """Remove masked entries, and tables with no others, so that adding or removing a secret changes nothing."""
    if not isinstance(value, dict):
        return value
    unmasked = {key: drop_redacted(item) for key, item in value.items() if item != REDACTED}
    return {key: item for key, item in unmasked.items() if item != {} or value[key] == {}}


def mask_secrets(text: str, secrets: Iterable[str]) -> str:
    """Replace each of `secrets` in `text`, also where JSON or `repr` has escaped it."""
    variants = {item for secret in secrets if secret for item in (secret, json.dumps(secret)[1:-1], repr(secret)[1:-1])}
    patterns = [
        # A short placeholder such as x is a substring of many words, so it must match at word boundaries.
        re.escape(variant) if len(variant) >= 8 else rf"(?<!\w){re.escape(variant)}(?!\w)"
        for variant in sorted(variants, key=len, reverse=True)
    ]
    return re.sub("|".join(patterns), "[key]", text) if patterns else text
