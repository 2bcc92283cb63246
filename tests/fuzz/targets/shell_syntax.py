"""Any text as a script, with `@` for a result. It is refused, or the result travels outside it."""

from slotwise.errors import InvalidInput
from slotwise.jobs.format.shell import fill_script

LITERAL, TEXT = "%%ops.a.results.x%%", "\ue000; $(it) 'is' \"text\""
EXAMPLES = [
    b"""echo @ '@' "@ $(cat `echo @`)" $'\\t@' \\@ $@ # @\nif true; then env sh -ec "echo '@'"; fi""",
    b"cat <<-END <<'TWO' | bash\n@\n\tEND\n@\nTWO\ncase @ in a) (echo @) <<<@;; esac",
    b"[[ @ -gt 0 ]]; let n=@; echo $(( (@) << 1 )) ${a[@]} ${s:@} $[@]",
]


def check(data):
    script, variables = data.decode(errors="replace").replace("\ue000", ""), {}
    try:
        filled = fill_script(script.replace("%", "").replace("@", LITERAL), lambda _: TEXT, variables)
    except InvalidInput:
        return
    assert "\0" not in filled and set(variables.values()) <= {TEXT}
    assert len(variables) + filled.count(TEXT[0]) == script.count("@")
    # Only a here-document with a quoted delimiter takes the text itself.
    assert TEXT[0] not in filled or "<<" in script.translate(dict.fromkeys(b"'\"\\"))
