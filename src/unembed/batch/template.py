"""Builds a row's text from a template that names its columns, such as `Ticket: {body}`."""

import json
import re
from collections.abc import Mapping
from typing import Any

from unembed.batch.tables import normalize_name
from unembed.errors import InputError, SettingError

# Braces around anything with a quote in it are left alone, so that a template can show an example of JSON.
_PLACEHOLDER = re.compile(r'\{\{([^{}"\n]+)\}\}|\{([^{}"\n]+)\}')


def has_placeholders(text: str) -> bool:
    return any(match[2] for match in _PLACEHOLDER.finditer(text))


class RowTemplate:
    def __init__(self, text: str) -> None:
        self._text = text
        self.names = list(dict.fromkeys(match[2] for match in _PLACEHOLDER.finditer(text) if match[2]))
        if not self.names:
            raise SettingError("`template` names no column, so all rows would be alike. Write one as in {body}.")

    def render(self, row: Mapping[Any, Any]) -> str:
        values = {normalize_name(str(key)): value for key, value in row.items()} | dict(row)

        def value_of(match: re.Match[str]) -> str:
            if match[1]:
                return f"{{{match[1]}}}"
            value = values.get(match[2], values.get(normalize_name(match[2])))
            if value is None:
                raise InputError(f"The row has no {match[2]!r} for the template.")
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)

        return _PLACEHOLDER.sub(value_of, self._text)
