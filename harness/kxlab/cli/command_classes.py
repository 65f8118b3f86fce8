"""Commands that extend typer's help or its parsing."""

from itertools import pairwise

from typer import _click
from typer.core import TyperCommand

_OTHER_GROUP = "Other options"
_OPTION_GROUPS = frozendict(
    {
        "Common options": "--base --arch --check --accept --out",
        "The source": "--tree --head --patch --prereq",
        "What to build": "--cc --profile --config --skip --quick --each-patch",
        "What to boot": "--append --rootfs --package --buildroot --runner --accel",
        "Tests and benchmarks": "--test --kselftest --kunit --bench --command --icache",
        "Timing": "--timed --boots --export --import",
        "The verdict": "--accept-growth --require-coverage --bisect --verbose",
        "Where it runs": "--jobs --unconfined --scheduler --shard --plan",
    }
)


class GroupedHelpCommand(TyperCommand):
    """Lists its options by purpose."""

    def format_options(self, ctx: _click.Context, formatter: _click.HelpFormatter) -> None:
        records = {
            parameter.opts[0]: record
            for parameter in self.get_params(ctx)
            if (record := parameter.get_help_record(ctx))
        }
        groups = {"Arguments": [name for name in records if not name.startswith("-")]}
        groups |= {title: names.split() for title, names in _OPTION_GROUPS.items()}
        groups[_OTHER_GROUP] = list(records)
        for title, names in groups.items():
            if rows := [records.pop(name) for name in names if name in records]:
                with formatter.section(title):
                    formatter.write_dl(rows)


class GuestCommand(TyperCommand):
    """Reads a --base that has no value as --unpatched."""

    def parse_args(self, ctx: _click.Context, args: list[str]) -> list[str]:
        option_count = args.index("--") if "--" in args else len(args)
        options = [
            "--unpatched" if argument == "--base" and following.startswith("-") else argument
            for argument, following in pairwise([*args[:option_count], "--"])
        ]
        return super().parse_args(ctx, [*options, *args[option_count:]])
