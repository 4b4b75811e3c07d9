"""Servers built on the openenv package, for that package's Python: `openenv_stock_servers.py KIND PORT`."""

import random
import sys

import uvicorn
from fastmcp import FastMCP
from fastmcp.exceptions import ToolError
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from pydantic import field_validator
from starlette.applications import Starlette
from starlette.routing import Mount


class Answer(Action):
    answer: str

    @field_validator("answer")
    @classmethod
    def reject_rude_answer(cls, answer):
        if answer == "rude":
            raise ValueError("be polite")
        return answer


class Report(Observation):
    text: str
    left: int


class Parity(Environment):
    """A three-turn environment. An answer gets reward 1 if it starts with the requested digit."""

    def reset(self, seed=None, **_):
        self.expected_digit, self.remaining_turns = str(random.Random(seed).randrange(2)), 3
        return Report(text=f"Game {seed}: say {self.expected_digit}.", left=self.remaining_turns)

    def step(self, action, **_):
        if action.answer == "raise":
            raise OSError(28, "No space left on device")
        if action.answer == "bad observation":
            return Report(text=None, left=0)
        self.remaining_turns -= 1
        reward = action.answer[:1] == self.expected_digit
        return Report(text="Again.", left=self.remaining_turns, reward=reward, done=not self.remaining_turns)

    @property
    def state(self):
        return State()


class Adder(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        tools, self.score = FastMCP("adder"), None

        @tools.tool
        def add(a: int, b: int) -> int:
            """Adds two numbers."""
            return a + b

        @tools.tool
        def submit(total: int) -> str:
            """Hands in the total."""
            self.score = float(total == self.total)
            return "Received."

        @tools.tool
        def fail(message: str, is_deliberate: bool = False) -> str:
            """Raises an exception."""
            raise (ToolError if is_deliberate else RuntimeError)(message)

        super().__init__(tools)

        @self.tool()
        def negate(a: int) -> int:
            """Is called without FastMCP's validation."""
            return -a

    def reset(self, seed=0, **_):
        self.total, self.score = seed + 1, None
        return Observation(metadata={"task": f"Submit {seed} + 1."})

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        observation.reward, observation.done = self.score, self.score is not None
        return observation

    def _step_impl(self, action, **_):
        raise ValueError("only tools")

    @property
    def state(self):
        return State()


apps = {
    "parity": create_fastapi_app(Parity, Answer, Report),
    "adder": create_fastapi_app(Adder, CallToolAction, CallToolObservation, max_concurrent_envs=4),
}
app = apps.get(sys.argv[1]) or Starlette(routes=[Mount(f"/{kind}", app) for kind, app in apps.items()])
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="critical")
