"""Train Hugging Face language models, fast and on exactly the right tokens."""

from typing import TYPE_CHECKING, Any

from burnish.utils.errors import TrainingError, UserError

if TYPE_CHECKING:
    from burnish.api import Run, chat, evaluate, export, plan, preview, report, train

__all__ = [
    "Run",
    "TrainingError",
    "UserError",
    "chat",
    "evaluate",
    "export",
    "plan",
    "preview",
    "report",
    "train",
]


def __getattr__(name: str) -> Any:
    """Import the API lazily, since the `burnish` command may re-execute itself at startup."""
    if name not in __all__:
        raise AttributeError(f"module 'burnish' has no attribute {name!r}")
    from burnish import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__
