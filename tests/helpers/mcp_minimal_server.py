"""A stdio MCP server of the 2025 protocol. It starts in milliseconds, for tests that need many processes."""

import json
import os
import signal
import sys

READ_ONLY_TOOLS = ("get_count", "get_pid", "get_variable", "crash", "hang")
count = 0


def call_tool(name, arguments):
    global count
    if name == "crash":
        sys.exit("the server crashed")
    if name == "hang":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.fork()
        with open(arguments["pid_file"], "a") as file:  # noqa: PTH123
            print(os.getpid(), file=file, flush=True)
        signal.pause()
    if name == "reject":
        return {"error": {"code": arguments["code"], "message": "rejected"}}
    if name == "fail":
        print(arguments.get("log", "").replace("_", ""), file=sys.stderr, flush=True)
        text = arguments["text"].replace("_", "")  # With an underscore, a text is not an echo of the argument.
        if "code" in arguments:
            return {"error": {"code": arguments["code"], "message": text}}
        return {"result": {"content": [{"type": "text", "text": text}], "isError": True}}
    count += name.startswith("increment")
    value = os.environ.get(arguments["name"]) if name == "get_variable" else os.getpid() if name == "get_pid" else count
    return {"result": {"content": [{"type": "text", "text": str(value)}]}}


def handle_request(method, parameters):
    if method == "initialize":
        server_info = {"name": "minimal", "version": "1"}
        return {"result": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": server_info}}
    if method == "tools/list":
        tools = [
            {"name": name, "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": name in READ_ONLY_TOOLS}}
            for name in (*READ_ONLY_TOOLS, "increment", "reject", "fail")
        ]
        annotations = {"readOnlyHint": True, "openWorldHint": False}
        tools.append({"name": "increment_privately", "inputSchema": {"type": "object"}, "annotations": annotations})
        return {"result": {"tools": tools}}
    if method == "tools/call":
        return call_tool(parameters["name"], parameters["arguments"])
    return {"error": {"code": -32601, "message": "Method not found"}}


print("A banner that is not JSON", flush=True)
for line in sys.stdin:
    if "id" in (request := json.loads(line)):
        response = handle_request(request["method"], request.get("params"))
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **response}), flush=True)
