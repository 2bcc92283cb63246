"""What people get wrong in a definition, and what they are told."""

import pytest

from slotwise import InvalidDefinition
from slotwise.jobs.format.source import parse
from slotwise.jobs.format.validation import validate
from tests.support.jobs import chat, container, job, op

HEAD = "ops:\n- id: a\n  type: process/run\n  args:\n"


def warnings_of(each):
    return [str(warning) for warning in validate(job(op("a", results={"x": "."}), each)).warnings]


@pytest.mark.parametrize(
    "text",
    [
        "%%op.a.results.x%%",
        "%% ops.a.results.x %%",
        "%%ops.a.results.x%",
        "%ops.a.host%",
        "%%globals.job%%",
        "%%Global.variables.X%%",
        "{{ ops.a.results.x }}",
    ],
)
def test_what_is_almost_a_literal_gets_a_warning(text):
    (warning,) = warnings_of(op("b", env={"X": f"%%global.job%% and {text}"}))
    assert f'ops[1].args.env.X: "{text}" stays as it is' in warning


@pytest.mark.parametrize(
    ("each", "expected"),
    [
        (chat("b", model="m", prompt="p", temprature=1), 'did you mean "temperature"?'),
        (chat("b", model="m", prompt="p", maxTokens=1), 'did you mean "max_tokens"?'),
        (container("b", entrypoint="/bin/sh -c"), "write a list"),
        (op("b", ["sh", "-c", "make", "make test"]), "cmd[3]: is not run"),
        (op("b", ["make", "&&", "ls"]), "cmd[1]: is passed to the program"),
    ],
)
def test_what_would_quietly_do_something_else_gets_a_warning(each, expected):
    (warning,) = warnings_of(each)
    assert expected in warning


@pytest.mark.parametrize(
    "each",
    [
        op("b", "date +%%Y%m; docker ps -f '{{.ID}}'; echo 5%%%ops.a.results.x%%%%ops.a.results.x%%"),
        op("b", ["sh", "-c", 'echo "$1"', "name", "&&"]),
        chat("b", model="m", prompt="p", repeat_penalty=1, top_logprobs=2, typical_p=1, top_k=3),
    ],
)
def test_what_is_meant_gets_none(each):
    assert warnings_of(each) == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (HEAD + "    cmd: ls\n  depends_on: [b]", "belongs under the op's `execution`"),
        (HEAD + "    cmd: ls\n  env: {}", "belongs under the op's `args`"),
        (HEAD + "    cmd: ls\n    results: {}", "belongs beside the op's `id`"),
        (HEAD + "    cmd: ls\n    image: busybox", "belongs under the `args` of a container/run"),
        (HEAD + "    cmd: ls\n    env: {X: [1,2]}", "not a list; if it is text, put it in quotes"),
        (HEAD + "    cmd: echo a: b", "put it in single quotes"),
        (HEAD + "    cmd: [ -f x ] && ls", "put it in single quotes"),
        (HEAD + r'    cmd: "grep \d"', "put it in single quotes"),
        (r'{"ops": [{"results": {"n": "\d+"}}]}', "write each backslash twice"),
    ],
)
def test_an_error_says_what_to_do(text, expected):
    with pytest.raises(InvalidDefinition) as refusal:
        validate(parse(text.encode()))
    assert expected in refusal.value.message


def test_the_work_dir_of_a_container_is_absolute():
    with pytest.raises(InvalidDefinition, match="work_dir: expected an absolute path in the container"):
        validate(job(container("a", work_dir="src")))


def test_ops_that_share_a_volume_cannot_ask_for_different_pools():
    volumes = [{"name": "v", "dest": "/v"}]
    ops = [container(pool, volumes=volumes, placement={"pool": pool}) for pool in ("a", "b")]
    with pytest.raises(InvalidDefinition, match=r"ops\[0\].execution.placement: .* differ in the pool"):
        validate(job(*ops))


def test_a_client_in_a_later_group_than_its_service_gets_a_warning():
    (warning,) = validate(
        job(op("web", expose=80, group=None), op("b", depends_on="web", group=None))
    ).warnings
    assert "give both the same `execution.group`" in warning.message
    assert validate(job(op("web", expose=80), op("b", depends_on="web"))).warnings == []
