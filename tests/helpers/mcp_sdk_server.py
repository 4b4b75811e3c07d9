"""An MCP server on the official package, for stdio and HTTP."""

import asyncio
import socket
import threading
from contextlib import contextmanager

import uvicorn
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server
from starlette.responses import PlainTextResponse

SCHEMA = {
    "type": "object",
    "title": "Arguments",
    "properties": {"text": {"anyOf": [{"$ref": "#/$defs/Text"}, {"type": "null"}]}},
    "$defs": {"Text": {"type": "string"}},
}
TOOL_NAMES = ["echo", "get.media", "get_structure", "fail"]
TOKEN = "test-token-0123456789"


async def list_tools(context, parameters):
    """Return one tool per page."""
    index = int((parameters and parameters.cursor) or 0)
    tool = types.Tool(name=TOOL_NAMES[index], description="A test tool.", input_schema=SCHEMA)
    return types.ListToolsResult(tools=[tool], next_cursor=str(index + 1) if index + 1 < len(TOOL_NAMES) else None)


async def call_tool(context, parameters):
    content = [types.TextContent(text=parameters.arguments.get("text", ""))]
    if parameters.name == "get.media":
        content = [
            types.ImageContent(data="AAAA", mime_type="image/png"),
            types.ResourceLink(name="a", uri="file:///a.txt"),
            types.EmbeddedResource(resource=types.TextResourceContents(uri="file:///b.txt", text="embedded")),
        ]
    if parameters.name == "get_structure":
        return types.CallToolResult(content=[], structured_content={"total": 3})
    return types.CallToolResult(content=content, is_error=parameters.name == "fail")


def create_server():
    return Server("test", on_list_tools=list_tools, on_call_tool=call_tool)


class Gateway:
    """An ASGI app that requires `TOKEN`, and responds with the statuses in `forced_statuses` first."""

    def __init__(self):
        self.forced_statuses = []
        self._app = create_server().streamable_http_app()

    async def __call__(self, scope, receive, send):
        app = self._app
        if scope["type"] == "http":
            if (b"authorization", f"Bearer {TOKEN}".encode()) not in scope["headers"]:
                app = PlainTextResponse("", 401)
            elif self.forced_statuses and (status := self.forced_statuses.pop(0)):
                app = PlainTextResponse("", status)
        await app(scope, receive, send)


@contextmanager
def serve_http():
    """Serve a `Gateway` on a thread, and yield it with its URL."""
    gateway = Gateway()
    server = uvicorn.Server(uvicorn.Config(gateway, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield gateway, f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            server.should_exit = True
            thread.join()


async def serve_stdio():
    server = create_server()
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    asyncio.run(serve_stdio())
