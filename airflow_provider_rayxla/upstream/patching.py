"""Replacing an attribute of another library's module, class or object, and putting it back."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Within the block, `owner` has `value` as its attribute `name`.

    The attribute must exist. If upstream has renamed it, nothing would ever read the replacement.
    """
    inherited = getattr(owner, name)
    # A class's own entry may be a descriptor, such as a static method, which `getattr` has already resolved.
    own = getattr(owner, "__dict__", {})
    was_own, original = name in own, own.get(name, inherited)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_own or name not in getattr(owner, "__dict__", {}):
            setattr(owner, name, original)
        else:
            delattr(owner, name)


def around(undo: ExitStack, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Until `undo` is closed, calls of the function `name` go to `wrapper`, which first gets the original."""
    undo.enter_context(replaced(owner, name, partial(wrapper, getattr(owner, name))))


def run_before(owner: object, name: str, action: Callable[..., None]) -> None:
    """For as long as `owner` lives, each call of its method `name` first calls `action` with the same arguments."""

    def preceded(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        action(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, partial(preceded, getattr(owner, name)))


def run_after(owner: object, name: str, action: Callable[[], None]) -> None:
    """For as long as `owner` lives, each call of its method `name` that returns is followed by `action`."""

    def followed(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        action()
        return result

    setattr(owner, name, partial(followed, getattr(owner, name)))
