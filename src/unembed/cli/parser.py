"""Subclasses of typer's command and group, with our own help, quicker conversion and stricter parsing."""

from collections import Counter
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from unembed.cli.help import help_page


class _Converter:
    """Converts option values in place of typer's converter, whose import of pydantic adds a quarter to a short run."""

    def coerce(self, value: Any, param: Any, ctx: Any) -> Any:
        described = param.type_descriptor
        if value is None:
            return None
        if described.choices:
            if value not in described.choices:
                raise typer.BadParameter(f"{value!r} is not one of {', '.join(described.choices)}")
            return value
        kind = described.item_type
        try:
            return list(map(kind, value)) if described.is_variadic else kind(value)
        except ValueError as error:
            raise typer.BadParameter(f"{value!r} is not a {'whole number' if kind is int else 'number'}") from error


class _Overrides:
    def get_params(self, ctx: Any) -> list[Any]:
        parameters: list[Any] = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            parameter.get_runtime_param = _Converter
        return parameters

    def get_help(self, ctx: Any) -> str:
        return help_page(ctx, all_options=False)


class Group(_Overrides, TyperGroup):
    pass


class Command(_Overrides, TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Reject a second value for an option that takes one, which would otherwise silently replace the first."""
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not (option.multiple or getattr(option, "is_flag", False) or ctx.resilient_parsing):
                ctx.fail(f"{option.opts[0]} takes one value, but was given {count} times")
        return super().parse_args(ctx, args)
