"""Plugins: user code loaded from `file.py:name` or `module:name`, and called without blocking other episodes."""

import ast
import asyncio
import functools
import hashlib
import importlib
import inspect
import sys
import traceback
import types
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import PlainSerializer, SerializationInfo, WrapValidator
from pydantic_core import to_json

from envs.errors import InputError, RolloutError

# Threads start on demand. The limit is high enough that no episode queues behind another's blocking call.
PLUGIN_EXECUTOR = ThreadPoolExecutor(4096, "user")


def format_reference(reference: str | Callable[..., Any]) -> str:
    """Return `reference` as `run.json` stores it: a callable as its name, which is the same in every process."""
    return reference if isinstance(reference, str) else f"<callable>:{_get_function_name(reference)}"


def _serialize_reference(reference: Any, info: SerializationInfo) -> Any:
    return format_reference(reference) if info.mode_is_json() else reference


if TYPE_CHECKING:
    PluginReference = str | Callable[..., Any]
    """The type of a setting that names user code, or in Python is that code."""
else:  # The command-line parser must see a plain string.
    PluginReference = Annotated[
        str,
        WrapValidator(lambda value, validate: value if callable(value) else validate(value)),
        PlainSerializer(_serialize_reference),
    ]


class Plugin:
    value: Any
    needs_main_thread = False
    """Whether a call has tried to install a signal handler."""

    def __init__(self, setting: str, reference: PluginReference, file: tuple[str, bytes] | None = None) -> None:
        """Load `reference`. Errors name `setting`. Unpickling passes `file`, the plugin's path and source."""
        self._setting, self._reference, self._file = setting, reference, file
        if not isinstance(reference, str):
            self.name, self.value = _get_function_name(reference), reference
            _ = self.pickled
            return
        location, _, self.name = reference.rpartition(":")
        if not location:
            raise InputError(f"{setting}: {reference!r} is not of the form file.py:name or module:name")
        try:
            if location.endswith(".py") and not file:
                path = Path(location).expanduser().resolve()
                self._file = str(path), path.read_bytes()
            module = _execute_module(*self._file) if self._file else importlib.import_module(location)
        except (Exception, SystemExit) as error:
            raise self.create_error(self.describe_error(error)) from None
        if not hasattr(module, self.name):
            raise self.create_error(f"{location} has no {self.name}")
        self.value = getattr(module, self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a file as its source, since other nodes lack the file and its globals may not be picklable."""
        return Plugin, (self._setting, self._reference, self._file)

    @functools.cached_property
    def pickled(self) -> bytes:
        """The plugin for another process. Raise `InputError` if it is a callable that cannot be pickled."""
        import cloudpickle  # type: ignore[import-untyped]

        try:
            return cloudpickle.dumps(self)
        except Exception as error:
            raise self.create_error(
                f"it cannot be sent to the env workers ({error}). Name it as file.py:name"
            ) from None

    def create_error(self, cause: str) -> InputError:
        return InputError(f"{self._setting}: {format_reference(self._reference)}: {cause}")

    def require_signature(self, parameter_names: str, argument_count: int) -> None:
        try:
            inspect.signature(self.value).bind(*[None] * argument_count)
        except TypeError:
            raise self.create_error(f"it must be callable as {self.name}({parameter_names})") from None

    async def await_result(self, result: Awaitable[Any]) -> Any:
        """Await `result`, and convert any exception to a `RolloutError` that names the user's file and line."""
        try:
            return await result
        except (Exception, SystemExit) as error:
            raise RolloutError(self.describe_error(error)) from None

    def describe_error(self, error: BaseException) -> str:
        """Format `error`, with the innermost line of the plugin's file in its traceback."""
        if isinstance(self._reference, str):
            module = sys.modules.get(self._reference.split(":")[0])
            path = self._file[0] if self._file else getattr(module, "__file__", "")
        else:
            path = getattr(getattr(_unwrap_function(self._reference), "__code__", None), "co_filename", "")
        frames = traceback.walk_tb(error.__traceback__)
        lines = [f"{path}:{line}: " for frame, line in frames if frame.f_code.co_filename == path]
        return "".join(lines[-1:]) + f"{type(error).__name__}: {error}"


async def call_plugin_function(function: Callable[[], Any], executor: Executor | None = PLUGIN_EXECUTOR) -> Any:
    """Call `function` in `executor`, or directly if that is None. Return its result, awaited if it is awaitable."""

    def call_function() -> Any:
        try:
            return function()
        except StopIteration as error:  # An asyncio future cannot hold a StopIteration.
            raise RuntimeError("StopIteration").with_traceback(error.__traceback__) from None

    try:
        result = await asyncio.wrap_future(executor.submit(call_function)) if executor else call_function()
        return await result if inspect.isawaitable(result) else result
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("it awaited something that was cancelled").with_traceback(error.__traceback__) from None


def hash_plugins(
    references: Iterable[PluginReference], callable_suffix: str = "", other_sources: Mapping[str, bytes] = {}
) -> dict[str, str]:
    """Return a digest of the source of each file or callable among `references`, and of `other_sources`, by name.

    `callable_suffix` is appended to the name of a callable, which is not unique.
    """
    sources = dict(other_sources)
    for reference in references:
        if not isinstance(reference, str):
            with suppress(OSError, TypeError, SyntaxError):  # It was defined interactively, or is built in.
                name = format_reference(reference) + callable_suffix
                sources[name] = sources.get(name, b"") + _read_source(_unwrap_function(reference)).encode()
        elif (path := Path(name := reference.rpartition(":")[0]).expanduser()).suffix == ".py" and path.exists():
            sources[name] = path.read_bytes()
    return {name: hashlib.sha256(source).hexdigest()[:16] for name, source in sorted(sources.items())}


def convert_to_text(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value, fallback=_convert_to_builtin).decode()


def _read_source(function: Any) -> str:
    """Return the source of `function`. For a lambda, omit the rest of its statement, which may have other settings."""
    if function.__name__ != "<lambda>":
        return inspect.getsource(function)
    nodes = ast.walk(ast.parse("".join(inspect.findsource(function)[0])))
    line = function.__code__.co_firstlineno
    return "\n".join(ast.unparse(node) for node in nodes if isinstance(node, ast.Lambda) and node.lineno == line)


def _unwrap_function(function: Any) -> Any:
    """Return the function that has the code of `function`, which may be a partial, decorated or a callable object."""
    function = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    return function if inspect.isroutine(function) else type(function).__call__


def _get_function_name(function: Any) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    return getattr(function, "__name__", type(function).__name__).strip("<>")


@functools.cache
def _execute_module(path: str, source: bytes) -> types.ModuleType:
    module = types.ModuleType(f"rollout_user_{abs(hash((path, source)))}")
    module.__file__ = path
    # Dataclasses and pydantic resolve a class's annotations through `sys.modules`.
    sys.modules[module.__name__] = module
    # The file may import sibling modules. Appending keeps them from shadowing installed packages.
    sys.path.append(str(Path(path).parent))
    exec(compile(source, path, "exec"), vars(module))
    return module


def _convert_to_builtin(value: Any) -> Any:
    """Convert a NumPy scalar or array to a number or list, and any other `value` to a string."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
