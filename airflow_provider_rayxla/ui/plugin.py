"""The Airflow plugin. It serves static files only: the pages ask Airflow's own API, as the signed-in user."""

from functools import cached_property
from pathlib import Path
from typing import Any

from airflow.sdk.plugins_manager import AirflowPlugin

_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'self'"),
    (b"x-content-type-options", b"nosniff"),
    # Revalidated on each visit, so that an upgrade never mixes old modules with new ones.
    (b"cache-control", b"no-cache"),
]


class Pages:
    """An ASGI app. Every task process loads the plugins, so the web framework is imported on the first request."""

    @cached_property
    def _files(self) -> Any:
        from starlette.staticfiles import StaticFiles

        return StaticFiles(directory=Path(__file__).with_name("static"), follow_symlink=True)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        async def send_with_headers(message: Any) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], *_HEADERS]}
            await send(message)

        await self._files(scope, receive, send_with_headers)


class RayXLAPlugin(AirflowPlugin):
    name = "rayxla"
    fastapi_apps = [{"name": "Ray XLA pages", "app": Pages(), "url_prefix": "/rayxla"}]  # noqa: RUF012
    # The addresses are relative to the UI's base, so they hold under any path prefix.
    external_views = [  # noqa: RUF012
        {
            "name": "Training",
            "destination": "task_instance",
            "url_route": "rayxla-training",
            # The page reads its task from Airflow's address. If this one changed with the task, each change would add
            # an entry to the browser's history, on which Back does nothing.
            "href": "rayxla/training.html",
        },
        {
            "name": "Models",
            "destination": "nav",
            "nav_top_level": True,
            "url_route": "rayxla-models",
            "href": "rayxla/models.html",
            "icon": "rayxla/models.svg",
            "icon_dark_mode": "rayxla/models.svg",
        },
    ]
