"""Splits each row of a batch into its prompt, its settings and the user's own fields, and runs the rows in order."""

import ast
import difflib
import json
import logging
import re
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from unembed.batch.results import BatchResults, frame_rows, is_pandas
from unembed.batch.tables import TEXT_COLUMNS, TableRow, normalize_name
from unembed.batch.template import RowTemplate, has_placeholders
from unembed.errors import InputError, SettingError, UnembedError
from unembed.prompts import Prompt
from unembed.settings.call import SETTINGS
from unembed.settings.declaring import SITES, SWITCH, TEXTS

# A runner takes tasks and a function that says whether the next has arrived, and yields their results in order.
type Runner[Task, T] = Callable[[Iterator[Task | UnembedError], Callable[[], bool]], Iterator[T | UnembedError]]
# An error in a row's place comes back as its result, so a reader can pass on what it couldn't parse.
type Row = Prompt | Mapping[str, Any] | UnembedError
log = logging.getLogger(__name__)
_EMPTY_CELLS = ("", "na", "n/a", "#n/a", "nan", "null", "none")
_BOOLEAN_CELLS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)
_PROMPT_KEYS = (*TEXT_COLUMNS, "messages", "ids")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_SETTING_SYNONYMS = {
    "temp": "temperature",
    "maxnewtokens": "max_tokens",
    "maxcompletiontokens": "max_tokens",
    "repetitionpenalty": "repeat_penalty",
    "stops": "stop",
    "tokens": "token",
}


class ParsedRow(NamedTuple):
    prompt: object
    settings: dict[str, Any]  # These are the settings that the row sets for itself.
    fields: dict[str, Any]  # The user's other keys are copied to the result.
    is_table: bool = False  # In a table, a number can't be told from a text.


def _bare(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


@lru_cache(1024)
def _misspelled_setting(key: str, settings: tuple[str, ...]) -> str | None:
    """Return the setting that a key seems to misspell. Short names must match exactly, or speed would be seed."""
    by_bare_name = {_bare(name): name for name in settings}
    by_bare_name |= {synonym: name for synonym, name in _SETTING_SYNONYMS.items() if name in settings}
    long_names = [name for name in by_bare_name if len(name) > 5 and name != "context"]
    close = [_bare(key)] if _bare(key) in by_bare_name else difflib.get_close_matches(_bare(key), long_names, 1, 0.85)
    return by_bare_name[close[0]] if close else None


def _parse_list(cell: object) -> list[Any] | None:
    """Parse a list as JSON, pandas or NumPy writes one, or return None."""
    if isinstance(cell, list | tuple):
        return list(cell)
    if not isinstance(cell, str) or not cell.startswith("["):
        return None
    with suppress(ValueError, RecursionError):
        items: list[Any] = json.loads(cell)
        return items
    if re.fullmatch(rf"\[\s*(({_QUOTED})[\s,]*)+\]\s*", cell):
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, cell)]
    return None


def _parse_cell(name: str, cell: object) -> object:
    """Parse a setting's value from a table's cell, with numbers and booleans as spreadsheets write them."""
    if not isinstance(cell, str):
        return cell
    if not cell:
        return None
    kind = SETTINGS[name].kind if name in SETTINGS else None
    if kind is None or (kind.option_type is str and name not in ("json_schema", "tools")):
        return cell
    if kind in (TEXTS, SITES):
        return _parse_list(cell) or cell
    if cell.strip().lower() in _EMPTY_CELLS:
        return None
    if kind is SWITCH:
        return _BOOLEAN_CELLS.get(cell.strip().lower(), cell)
    with suppress(ValueError, RecursionError):
        if kind.option_type is float:
            return float(cell.replace(",", "."))
        if kind.option_type is int:
            return int(re.sub(r"[.,]0{1,2}$", "", cell.strip()))  # Three zeros could be thousands.
        return json.loads(cell)
    return cell  # The setting's own check will reject it.


class RowReader:
    """Splits rows. The prompt comes from `column` or `template`, or else from a key such as `prompt` or `text`.

    `settings` are the keys that a row may set for itself. With a template, `choices` may have placeholders too.
    """

    def __init__(
        self, settings: Collection[str], column: str | None, template: str | None, choices: object = None
    ) -> None:
        if not all(isinstance(value, str | None) for value in (column, template)):
            raise SettingError("`column` and `template` must be strings.")
        if column is not None and template is not None:
            raise SettingError("Give only one of `column` and `template`.")
        self._settings = tuple(settings)
        self._setting_keys_by_header: dict[tuple[str, ...], dict[str, str]] = {}
        self._column = column
        self._template = None if template is None else RowTemplate(template)
        texts = SETTINGS["choice"].check(choices) if choices is not None and template is not None else ()
        self._choices = [RowTemplate(text) if has_placeholders(text) else text for text in texts]

    def _text_keys(self, row: Mapping[Any, Any]) -> list[str]:
        if self._template:
            return []
        names = [self._column] if self._column is not None else _PROMPT_KEYS
        if isinstance(row, TableRow):
            wanted = set(map(normalize_name, names)) - {"messages", "ids"}
            lists = [key for key in names if isinstance(row.get(key), list)]  # which only a DataFrame has
            return lists or [key for key in row if normalize_name(key) in wanted]
        return [key for key in names if row.get(key) is not None]

    def _could_be_data(self, name: str) -> bool:
        """Return whether a column that is named like a setting should be left alone.

        A table that needs `column` or `template` wasn't made for a batch, so its `temperature` may be the weather's.
        """
        if self._template:
            return "_" not in name and name not in ("token", "versus")
        is_custom_text = self._column is not None and normalize_name(self._column) not in TEXT_COLUMNS
        return is_custom_text and "_" not in name and name not in ("token", "versus", "context")

    def _setting_keys(self, row: Mapping[Any, Any]) -> dict[Any, str]:
        """Map those of the row's keys that are settings to the settings' names."""
        taken = self._template.names if self._template else [self._column or ""]
        if not isinstance(row, TableRow):
            return {name: name for name in self._settings if name in row and name not in taken}
        if (columns := tuple(row)) not in self._setting_keys_by_header:
            by_bare_name = {_bare(name): name for name in self._settings}
            named = {key: by_bare_name[_bare(key)] for key in row if _bare(key) in by_bare_name}
            named = {key: name for key, name in named.items() if normalize_name(key) not in map(normalize_name, taken)}
            for key, name in named.items():
                if self._could_be_data(name) and name != "choice":
                    log.warning("The column %r is treated as data, not as a setting.", key)
            named = {key: name for key, name in named.items() if not self._could_be_data(name)}
            self._setting_keys_by_header[columns] = named
        return self._setting_keys_by_header[columns]

    def _choice_key(self, row: Mapping[Any, Any]) -> str | None:
        """Return the key of a list of choices, which benchmarks call `choices`. It always counts as a setting."""
        for key in row if "choice" in self._settings else ():
            value = row[key]
            if isinstance(row, TableRow):
                is_list = normalize_name(key) in ("choice", "choices") and bool(_parse_list(value))
            else:
                is_list = key in ("choice", "choices") and isinstance(value, list | tuple)
            if is_list:
                return str(key)
        return None

    def _own_settings(self, row: Mapping[Any, Any]) -> dict[str, Any]:
        keys = self._setting_keys(row)
        if len(set(keys.values())) < len(keys):
            raise InputError(f"Two of the columns {', '.join(map(repr, keys))} name one setting. Remove one.")
        own = {name: row[key] for key, name in keys.items() if row[key] is not None}
        if key := self._choice_key(row):
            own["choice"] = row[key]
        if isinstance(row, TableRow):
            own = {name: value for name, cell in own.items() if (value := _parse_cell(name, cell)) is not None}
        if "choice" not in own and any(isinstance(each, RowTemplate) for each in self._choices):
            own["choice"] = [each if isinstance(each, str) else each.render(row) for each in self._choices]
        return own

    def settings_in(self, row: object) -> set[str]:
        """Return the names of the settings that a row has a key for, even if it has no value."""
        if not isinstance(row, Mapping):
            return set()
        names = set(self._setting_keys(row).values())
        return names | {"choice"} if self._choice_key(row) else names

    def fields(self, row: object) -> dict[str, Any]:
        """Return what a row holds besides its prompt and settings."""
        if not isinstance(row, Mapping):
            return {}
        used = {*self._text_keys(row), *self._setting_keys(row), self._choice_key(row)}
        return {
            key: value for key, value in row.items() if key not in used and not (key in _PROMPT_KEYS and value is None)
        }

    def split(self, row: object) -> ParsedRow:
        if isinstance(row, UnembedError):
            raise row
        if isinstance(row, TableRow) and row.fault:
            raise InputError(row.fault)
        if not isinstance(row, Mapping):
            if self._column is not None:
                raise InputError(f"The row is not an object, so it has no {self._column!r}.")
            if self._template and not isinstance(row, str):
                raise InputError("A template needs a row that is a text or an object.")
            return ParsedRow(self._template.render(dict.fromkeys(TEXT_COLUMNS, row)) if self._template else row, {}, {})

        is_custom_text = isinstance(row, TableRow) and (self._template or self._column is not None)
        settings = () if is_custom_text else self._settings
        fields = self.fields(row)
        for key in fields:
            is_data = not isinstance(key, str) or (self._template and key in self._template.names)
            if not is_data and (meant := _misspelled_setting(key, settings)):
                raise InputError(
                    f"{key!r} is not a setting. Spell it {meant!r}, or if it is data, call it something else."
                )
        prompt = self._template.render(row) if self._template else self._prompt(row)
        return ParsedRow(prompt, self._own_settings(row), fields, isinstance(row, TableRow))

    def _prompt(self, row: Mapping[str, Any]) -> object:
        keys = self._text_keys(row)
        if self._column is not None and not keys:
            raise InputError(f"The row has no {self._column!r}.")
        if len(keys) > 1 and keys[0] == "prompt" and "context" not in self._settings:
            keys = [key for key in keys if key != "text"]  # Beside a prompt, `text` is probably an earlier result.
        if len(keys) != 1:
            raise InputError(f"A row needs exactly one of {', '.join(f'`{key}`' for key in _PROMPT_KEYS)}.")
        prompt = row[keys[0]]
        if isinstance(row, TableRow) and (prompt is None or (isinstance(prompt, str) and not prompt.strip())):
            raise InputError(f"The row's {keys[0]!r} is empty.")
        if keys[0] in ("messages", "ids") and isinstance(prompt, str) and self._column is None:
            raise InputError(f"`{keys[0]}` must be a list, not a string.")
        return prompt


def run_rows[Task, T](
    rows: Iterable[Row],
    reader: RowReader,
    start: Callable[[int, ParsedRow], Task],
    runner: Runner[Task, T],
    first_row: int,
    ready: Callable[[], bool],
) -> BatchResults[T]:
    """Make a task of each row with `start`, and yield the runner's results with their `row` and `fields` set.

    Rows are numbered from `first_row`, and `ready` says whether the next has arrived. Bad arguments raise at once.
    """
    source = rows
    if is_pandas(rows, "DataFrame"):
        rows = frame_rows(rows)
    # Iterating over a string, a mapping or another library's data frame would give letters, keys or columns.
    if isinstance(rows, str | bytes):
        raise InputError("A batch is a list of rows, not one string.")
    is_keyed = isinstance(rows, Mapping) or hasattr(rows, "columns")
    if is_keyed or not isinstance(rows, Iterable) or getattr(rows, "ndim", 1) == 0:
        raise InputError(f"A batch is a list of rows, not a {type(rows).__name__}.")
    if not isinstance(first_row, int) or first_row < 0:
        raise InputError(f"first_row must be a whole number, 0 or more, not {first_row!r}.")
    if not callable(ready):
        raise InputError("ready must be a function.")
    pending: deque[tuple[Row, dict[str, Any]]] = deque()

    def tasks() -> Iterator[Task | UnembedError]:
        for index, row in enumerate(rows, first_row):
            pending.append((row, reader.fields(row)))
            try:
                task: Task | UnembedError = start(index, reader.split(row))
            except UnembedError as error:
                task = error
            yield task

    def results() -> Generator[tuple[int, object, T | UnembedError]]:
        outcome: Any
        for place, outcome in enumerate(runner(tasks(), ready)):
            row, fields = pending.popleft()
            outcome.row = first_row + place
            outcome.fields = fields or None
            yield place, row, outcome

    return BatchResults(results(), source)
