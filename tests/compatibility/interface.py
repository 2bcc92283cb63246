"""The public interface as a table of names, each with what may be passed to it or read from it.

`python -m tests.compatibility.interface` adds today's to `interface.txt`, as a release does.
"""

import dataclasses
import enum
import inspect
import typing
from pathlib import Path

import click
import msgspec

import slotwise
from slotwise.cli.main import slotwise as root_command
from slotwise.config.settings import Config
from slotwise.server.access import NEEDS

RELEASED = Path(__file__).with_name("interface.txt")
REQUIRED = "!"
"""Marks what a caller must pass. All else is something that a caller may use."""
# Users are handed these, and never make one.
RECEIVED = ("HeldLease", "AsyncHeldLease", "RunnerInstance", "InvalidDefinition", "EventEmitter", "Problem")
# One part of Slotwise calls these on another, and the manual does not mention them.
INTERNAL = ("on_behalf_of", "count_request", "diagnose", "move", "record_output", "choose", "copy")


def parameters(function):
    """`0:name` can also be passed by position."""
    found = set()
    listed = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for place, each in enumerate(listed):
        if each.kind is each.VAR_KEYWORD:
            found |= {key for keys in typing.get_args(each.annotation) for key in keys.__annotations__}
        elif each.kind is not each.VAR_POSITIONAL:
            found.add(each.name if each.kind is each.KEYWORD_ONLY else f"{place}:{each.name}")
            if each.default is each.empty:
                found.add(REQUIRED + each.name)
    return found | ({"async"} if inspect.iscoroutinefunction(function) else set())


def attributes(kind):
    if issubclass(kind, msgspec.Struct):
        return set(kind.__struct_fields__)
    if issubclass(kind, enum.Enum):
        return set(kind.__members__)
    declared = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    computed = [name for name, _ in inspect.getmembers(kind, lambda member: isinstance(member, property))]
    return {name for name in declared + computed if not name.startswith("_")}


def classes():
    for name in slotwise.__all__:
        kind = getattr(slotwise, name)
        bases = {f"<{base.__name__}" for base in kind.__mro__[1:] if issubclass(base, Exception)}
        yield f"class {name}", attributes(kind) | bases
        for member, function in inspect.getmembers(kind, inspect.isfunction):
            is_public = name not in RECEIVED if member == "__init__" else member[0] != "_"
            is_inherited = bases and member not in vars(kind)
            if is_public and not is_inherited and member not in INTERNAL:
                yield f"method {name}.{member}", parameters(function)


def commands(command=root_command, path="slotwise"):
    options = [each for each in command.params if isinstance(each, click.Option)]
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    flags = {flag for each in options for flag in each.opts + each.secondary_opts}
    required = {REQUIRED + each.opts[0] for each in command.params if each.required}
    yield f"command {path}", flags | required | {str(place) for place in range(len(arguments))}
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(command.get_command(context, name), f"{path} {name}")


def settings():
    for table in msgspec.structs.fields(Config):
        for kind in (table.type, *typing.get_args(table.type)):
            if hasattr(kind, "__struct_encode_fields__"):
                yield f"table {table.name}", set(kind.__struct_encode_fields__)


def present():
    return dict([*classes(), *commands(), *settings(), *((f"route {route}", set()) for route in NEEDS)])


def released():
    rows = (line.partition(" |") for line in RELEASED.read_text().splitlines())
    return {name: set(words.split()) for name, _, words in rows}


def breaks(old, new):
    """What a program that was written against `old` would run into."""
    for name, words in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        for word in sorted(words ^ new[name]):
            if word in words and not word.startswith(REQUIRED):
                yield f"{name} has lost {word}"
            elif word not in words and word.startswith(REQUIRED):
                yield f"{name} now requires {word[1:]}"


if __name__ == "__main__":
    if problems := list(breaks(released(), present())):
        raise SystemExit("\n".join(problems))
    lines = (" ".join([name, "|", *sorted(words)]) for name, words in sorted(present().items()))
    RELEASED.write_text("\n".join(lines) + "\n")
