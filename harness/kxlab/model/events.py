"""The events that a run emits. The pipeline never prints."""

from collections.abc import Callable
from dataclasses import dataclass

from kxlab.model.change import Change
from kxlab.model.records import Diagnostic
from kxlab.model.result import Result, Target


@dataclass(frozen=True)
class RunStartedEvent:
    change: Change
    targets: tuple[str, ...]


@dataclass(frozen=True)
class ProgressEvent:
    target: str
    stage: str
    detail: str = ""


@dataclass(frozen=True)
class EarlyErrorEvent:
    """A compile error on the patched side, reported before it is compared with base."""

    target: str
    error: Diagnostic


@dataclass(frozen=True)
class TargetFinishedEvent:
    target: Target


@dataclass(frozen=True)
class ProvisionalResultEvent:
    """The result of the quick build, emitted before the full result."""

    result: Result


Event = (
    RunStartedEvent | ProgressEvent | EarlyErrorEvent | TargetFinishedEvent | ProvisionalResultEvent
)
EventHandler = Callable[[Event], None]
