"""Tools that other processes provide: MCP servers and web search."""

from envs.settings import EnvSettings
from envs.tools import ToolSource


def load_tool_sources(settings: EnvSettings) -> list[ToolSource]:
    """Return the sources that `settings` enables. Raise `InputError` if a server is not usable."""
    sources: list[ToolSource] = []
    # The imports are deferred, since `mcp` takes a second to load.
    if settings.search_url:
        from envs.external_tools.web_search import load_web_search

        sources.append(load_web_search(settings.search_url, settings.limits.seconds))
    if settings.mcp:
        from envs.external_tools.mcp_tools import load_mcp_tools

        sources.append(load_mcp_tools(settings.mcp, settings.limits.seconds))
    return sources
