"""A value with literals as JSON, and then a result's matches, one to a line.

Only what the author wrote is looked up, and the outcome is a refusal or a value that can be sent as JSON.
"""

import json

import orjson

from slotwise.errors import InvalidInput
from slotwise.jobs.format.literals import LITERAL, Expander, find_literals, needs_expansion, parse_reference

X = b'"%%ops.a.results.x%%"'
EXAMPLES = [
    b'"<%%ops.a.results.x.0%% %%item%% 50%%>"\n%%global.secret%%\n%%',
    b'[%s,["__remove-if-empty__",%s],{"__spread__":%s}]\n["%%%%item.a%%%%",{"__spread__":1}]' % (X, X, X),
    b'{"a":1,"__spread__":%s,"chunked":true}\n{"a":"\\u00e9",\n"b":[1e9,null]}' % X,
    b'{"%%%%global.k%%%%":2,"__pairs__":%s}\n{"key":[[1]],"value":"%%%%ops.b.host%%%%"}' % X,
]


def check(data):
    first, *matches = data.decode(errors="replace").split("\n")
    try:
        written = orjson.loads(first)
        orjson.dumps([[written]] if first.count("[") + first.count("{") < 32 else object())
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        written = first
    literals = {literal for _, literal in find_literals(written)}

    def lookup(literal):
        assert literal in literals
        if reference := parse_reference(literal, ("a", "a.b")):
            assert literal.removeprefix("ops.").startswith(f"{reference.op_id}.{reference.field}")
        return matches

    try:
        expanded = Expander(lookup).value(written)
    except InvalidInput as refusal:
        refusal.message.encode()
        return
    json.dumps(expanded, allow_nan=False, ensure_ascii=False).encode()
    if isinstance(written, str):
        assert expanded == " ".join(matches).join(LITERAL.split(written)[::2])
    elif not needs_expansion(written):
        assert expanded == written
