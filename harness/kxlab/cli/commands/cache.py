"""kxlab cache."""

from collections import Counter
from typing import Annotated

import typer

lazy from kxlab.cache import Cache, get_max_size_bytes

app = typer.Typer()


@app.command("cache")
def manage_cache(
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove the oldest entries down to the size limit.")
    ] = False,
    clear: Annotated[
        bool, typer.Option("--clear", help="Remove all that no run is using.")
    ] = False,
) -> None:
    """Show what the cache holds, or prune it."""
    max_size_bytes = get_max_size_bytes()
    with Cache() as cache:
        if prune or clear:
            print(f"Freed {cache.prune_entries(-1 if clear else max_size_bytes) / 1e9:.2f} GB")
        entry_counts, sizes = Counter[str](), Counter[str]()
        for entry in cache.list_entries():
            entry_counts[entry.path.parent.name] += 1
            sizes[entry.path.parent.name] += entry.disk_bytes
    for kind, size in sizes.most_common():
        print(f"{kind:10} {entry_counts[kind]:5} entries {size / 1e9:7.2f} GB")
    print(
        f"{cache.root}: {sizes.total() / 1e9:.2f} GB of {max_size_bytes / 1e9:g} GB "
        "(KXLAB_CACHE_GB)"
    )
