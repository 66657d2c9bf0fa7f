"""The Jupyter Server extension, which reads the kernels' status boards for the sidebar."""

from typing import Any


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    """Tell Jupyter Server that this module is the extension to load. It calls this by name."""
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: Any) -> None:
    """Add our routes. Jupyter Server calls this by name when it loads the extension."""
    from parallel_magics.server.routes import routes

    server.web_app.add_handlers(".*$", routes(server.web_app.settings["base_url"]))
