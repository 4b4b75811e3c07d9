from envs.support.storage import resolve_location
from rollout_cli.parameters import Port


def view(location: str, /, *others: str, port: Port = 8200) -> None:
    """Show a run, or any dump in the published row format, on a local web page.

    Args:
        location: The directory or URI of a finished or active run, or a directory or file of JSONL rows.
        others: More locations, to compare with the first.
    """
    from envs.support import http_server
    from rollout_cli.viewer.app import make_app

    with http_server.open_listener("127.0.0.1", port) as listener:
        app = make_app(*map(resolve_location, (location, *others)))
        print(f"Open {http_server.get_listener_url(listener)}", flush=True)
        http_server.serve_app(app, listener, max_bytes=0)
