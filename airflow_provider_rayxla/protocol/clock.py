"""The clock that code with time limits uses, so that tests can replace it."""

from typing import Protocol


class Clock(Protocol):
    """The `time` module, or a test's stand-in for it."""

    def time(self) -> float: ...

    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...
