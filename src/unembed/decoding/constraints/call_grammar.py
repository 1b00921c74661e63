"""Write the grammar of an answer's tool calls, in llguidance's dialect of Lark.

Arguments in JSON are left to llguidance, which enforces a schema itself. For any other syntax, `KeyedGrammar` turns the
schema into rules.
"""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any

from unembed.chat.answer_format import CallSyntax, JsonArguments
from unembed.decoding.constraints.grammar import grammar_problem, json_rule
from unembed.decoding.constraints.keyed_grammar import KeyedGrammar, literal
from unembed.decoding.constraints.schema_libraries import Schema
from unembed.decoding.constraints.schemas import enforceable, loosened
from unembed.errors import InputError
from unembed.settings.tools import CallRules


def _check(grammar: str) -> None:
    if problem := grammar_problem(grammar):
        raise InputError(f"The JSON schema can't be used: {problem}")


def _call_rules(rule: str, name: str, schema: Schema, syntax: CallSyntax) -> str:
    """Return the definition of `rule`, which matches one tool's name and arguments, with any rules that it needs."""
    _check(f"start: {json_rule(schema)}")  # KeyedGrammar too relies on each keyword's value being of the right kind.
    arguments = syntax.arguments
    if isinstance(arguments, JsonArguments):
        return f"{rule}: {literal(name + arguments.before)} {json_rule(schema)} {literal(arguments.after)}"
    rules = KeyedGrammar(rule, arguments, schema).call(name)
    _check(f"start: {rule}\n{rules}")
    return rules


def _can_enforce(schema: Schema) -> bool:
    return not grammar_problem(f"start: {json_rule(schema)}")


@lru_cache(1024)
def _tool_rules(rule: str, function_json: str, syntax: CallSyntax) -> str:
    """Enforce all of a strict tool's schema, and as much of any other tool's as can be enforced."""
    function: dict[str, Any] = json.loads(function_json)
    name, schema = function["name"], function["parameters"] | {"type": "object"}
    if function.get("strict"):
        try:
            return _call_rules(rule, name, enforceable(schema), syntax)
        except InputError as error:
            raise InputError(f"The tool {name!r} is strict. {error}") from error
    with suppress(InputError, RecursionError):
        return _call_rules(rule, name, enforceable(loosened(schema, schema, _can_enforce)), syntax)
    return _call_rules(rule, name, {"type": "object"}, syntax)


def calls_grammar(syntax: CallSyntax, rules: CallRules) -> str:
    """Return the grammar of the calls that the rules allow, from their opening to their closing."""
    tools = {f"tool{index}": function for index, function in enumerate(rules.functions)}
    more = f"({literal(syntax.next_call)} call)*" if syntax.next_call and rules.allows_several else ""
    return "\n".join(
        [
            f"start: ({' | '.join(map(literal, syntax.openings))}) call {more} {literal(syntax.closing)}",
            f"call: {' | '.join(tools)}",
            *(_tool_rules(rule, json.dumps(function), syntax) for rule, function in tools.items()),
        ]
    )
