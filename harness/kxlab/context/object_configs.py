"""The configs under which single objects are compiled."""

from dataclasses import dataclass
from typing import Self

from kxlab.build import kconfig
from kxlab.build.kconfig import KconfigRequest, Options
from kxlab.cache import compute_digest

_MAX_DESCRIBED_OPTIONS = 12


@dataclass(frozen=True)
class ObjectConfig:
    name: str  # for file names
    description: str  # for messages
    request: KconfigRequest | None = None  # None is the target's own config

    @classmethod
    def create_minimal(cls, options: Options) -> Self:
        """allnoconfig plus `options`: all else that can be off is off."""
        settings = [f"{name}={value}".removesuffix("=y") for name, value in options.items()]
        if len(settings) > _MAX_DESCRIBED_OPTIONS:
            settings[_MAX_DESCRIBED_OPTIONS:] = ["..."]
        return cls(
            f"minimal-{compute_digest(options)[:6]}",
            f"allnoconfig plus {', '.join(settings)}",
            KconfigRequest(options=frozendict(options)),
        )


def get_default_config(objects_only: bool) -> ObjectConfig:
    if objects_only:
        return ObjectConfig(kconfig.ALLMODCONFIG, kconfig.ALLMODCONFIG)
    return ObjectConfig("own", "the target's config")
