"""An approximate parser of shell commands, which finds the programs that they run and the files that they name."""

import re
import shlex
from collections.abc import Callable, Iterator
from itertools import dropwhile

_TOKEN = re.compile(
    r"""\#.* | \\\n | (?P<separator>[;&|()`\n]) | (?P<redirection>>[>&|]?[ \t]*)?
    (?P<word>(?:"(?:\\.|[^"\\])*+" | '[^']*' | \\. | [^\s;&|()<>`"'\\])++)""",
    re.VERBOSE,
)
_SUBSTITUTION = re.compile(r"(?<=\$\()[^()]*(?=\))")
_COMMAND_PREFIX = re.compile(r"\w+=.*|-.*|[\d.]+[smh]?|[!{]|env|exec|nice|nohup|time|timeout|if|then|else|while|do")
"""A word before a program's name: an assignment, a keyword, or a wrapper with its options."""


def iterate_commands(script: str) -> Iterator[list[str]]:
    """Yield the program and the arguments, unquoted, of each simple command in `script`."""
    words: list[str] = []
    for token in _TOKEN.finditer(f"{script}\n"):
        if token["separator"]:
            if command := list(dropwhile(_COMMAND_PREFIX.fullmatch, words)):
                yield command
            words = []
        elif token["word"] and not token["redirection"]:
            words.append(_unquote_word(token["word"]))


def replace_words(script: str, get_replacement: Callable[[str, str], str | None]) -> str:
    """Return `script` with the value of each word replaced, unless a redirection writes to that word.

    `get_replacement` takes the `name=` prefix, if any, and the unquoted value. It returns None to keep the word.
    """
    output_files = {token["word"] for token in _TOKEN.finditer(script) if token["redirection"]}

    def replace_token(token: re.Match[str]) -> str:
        if not (word := token["word"]) or word in output_files:
            return token[0]
        if word.startswith('"') and _SUBSTITUTION.search(word):
            return _SUBSTITUTION.sub(lambda match: replace_words(match[0], get_replacement), word)
        [(prefix, value)] = re.findall(r"(?s)^([\w-]+=)?(.*)", word)
        replacement = get_replacement(prefix, _unquote_word(value))
        return word if replacement is None else prefix + shlex.quote(replacement)

    return _TOKEN.sub(replace_token, script)


def _unquote_word(word: str) -> str:
    return "".join(shlex.split(word))
