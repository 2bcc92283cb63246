import shutil
import subprocess
from contextlib import suppress

import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from slotwise import JobSettings, limits
from slotwise.errors import InvalidInput
from slotwise.jobs.engine.states import OpState
from slotwise.jobs.format.definition import ResultRule
from slotwise.jobs.format.expansion import launch_args
from slotwise.jobs.format.literals import Expander
from slotwise.jobs.format.results import Matcher
from slotwise.jobs.format.validation import validate
from slotwise.jobs.providers.base import Address
from slotwise.jobs.running.values import Values
from tests.support.jobs import chat, container, job, op

RESULTS = {
    "two": ["a", "b"],
    "none": [],
    "obj": ['{"A":"1"}'],
    "nums": ["[80,81]"],
    "halves": ["[80,", "81]"],
    "pairs": ['[{"key": "K", "value": "V"}]'],
    "sly": ["%%global.job%%", "__remove-if-empty__"],
}


def ref(key):
    return f"%%ops.src.1.results.{key}%%"


def values_for(*ops, results=RESULTS, settings=None, **top):
    source = container("src.1", results=dict.fromkeys(results, "."), expose=80)
    plan = validate(job(source, *ops, **top)).plan
    states = {op_id: OpState(id=op_id) for op_id in plan.ops}
    address = Address(host="src-1", ip="10.0.0.2", ports={80: ("127.0.0.1", 4000)})
    states["src.1"] = OpState(id="src.1", results=results, address=address)
    return plan, Values(plan, states, settings or JobSettings(), "job-1", "app")


def launched(reader, **options):
    plan, values = values_for(reader, **options)
    return launch_args(plan, plan.ops[reader["id"]], values.lookup)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (f"x={ref('two')}", "x=a b"),
        (["x", ref("two")], ["x", "a", "b"]),
        (["x", ref("none")], ["x"]),
        ([ref("two.1")], ["b"]),
        ({"A": "0", "Z": "z", "__spread__": ref("obj")}, {"A": "1", "Z": "z"}),
        ({"__spread__": ref("obj"), "A": "0"}, {"A": "1"}),
        ([1, {"__spread__": ref("nums")}], [1, 80, 81]),
        ([1, {"__spread__": ref("halves"), "chunked": True}], [1, 80, 81]),
        ({"__pairs__": ref("pairs")}, {"K": "V"}),
        ({"__pairs__": [{"key": "K", "value": "V"}]}, {"K": "V"}),
        ({"kept": 1, "field": ["__remove-if-empty__", ref("none")]}, {"kept": 1}),
        ({"field": ["__remove-if-empty__", ref("two")]}, {"field": ["a", "b"]}),
        ([ref("sly")], RESULTS["sly"]),
        (
            {"X": "[1,2]", "Y": "100%% of %%s%%", "Z": ref("nums")},
            {"X": "[1,2]", "Y": "100%% of %%s%%", "Z": "[80,81]"},
        ),
        ("%%global.job%% %%global.project%% %%global.variables.V%%", "job-1 app v"),
        (
            "%%ops.src.1.host%% %%ops.src.1.container_ip%% %%ops.src.1.endpoint.80%%",
            "src-1 10.0.0.2 127.0.0.1:4000",
        ),
    ],
)
def test_the_table_of_literals_and_collections(written, expected):
    _, values = values_for(**{"global": {"variables": {"V": "v"}}})
    assert Expander(values.lookup).value(written) == expected


def test_addresses_are_those_by_which_the_reader_gets_there():
    _, values = values_for(op("local", expose=81), settings=JobSettings(public_address="box.example"))
    assert values.lookup("ops.src.1.endpoint.80", this_machine="10.0.0.1") == "src-1:80"
    assert values.lookup("ops.local.endpoint.81", this_machine="10.0.0.1") == "10.0.0.1:81"
    assert values.lookup("ops.local.endpoint.81") == "127.0.0.1:81"
    assert values.lookup("ops.src.1.deployment_endpoint") == "box.example:4000"
    assert values.lookup("global.frps_address") == "box.example"
    assert values.lookup("ops.local.endpoint.81", this_machine="fd00::1") == "[fd00::1]:81"


def test_a_missing_or_unfit_value_is_named():
    with pytest.raises(InvalidInput, match=r"%%ops\.src\.1\.results\.two\.2%% has no value"):
        launched(op("b", ["echo", ref("two.2")]))
    with pytest.raises(InvalidInput, match=r"needs JSON, which %%ops\.src\.1\.results\.two%%"):
        launched(op("b", env={"__spread__": ref("two")}))
    with pytest.raises(InvalidInput, match=r"args\.expose\[0\]: expected a whole number"):
        launched(op("b", expose=ref("two.0")))


def test_an_op_overrides_global_and_env_is_merged():
    shared = {
        "image": "base",
        "work_dir": "/g",
        "gpu": True,
        "env": {"A": "g", "B": "g", "J": "%%global.job%%"},
    }
    own = op(
        "b", type="container/run", gpu=False, env={"B": "own", "__spread__": ref("obj")}, expose=ref("nums")
    )
    args = launched(own, **{"global": shared})
    assert (args.image, args.work_dir, args.gpu, args.ports) == ("base", "/g", False, [80, 81])
    assert args.env == {"A": "1", "B": "own", "J": "job-1"}
    spread = {"env": {"__spread__": "%%global.variables.E%%"}, "variables": {"E": '{"A": 1, "B": 1}'}}
    assert launched(op("b", env={"A": "own"}), **{"global": spread}).env == {"A": "own", "B": "1"}


def test_a_variable_can_be_removed_if_it_is_empty():
    env = {key: ["__remove-if-empty__", ref(key)] for key in ("none", "two")}
    assert launched(op("b", env=env)).env == {"two": "a b"}


def test_a_gpu_op_falls_back_on_the_memory_that_the_job_requires():
    meta = {"system_requirements": {"required_vram": 2}}
    assert launched(op("b", gpu=True), meta=meta).vram_bytes == 2 * 2**30
    assert launched(op("b", gpu=True, required_vram=0.5), meta=meta).vram_bytes == 2**29


JUNK = [
    None,
    True,
    0,
    -1,
    1.5,
    2**70,
    "",
    " ",
    "80",
    "1-2\n",
    "٣-٤",
    "x",
    [],
    [[]],
    {},
    {"": {}},
    ["__remove-if-empty__"],
]
JUNK += [
    ref("two"),
    ref("obj"),
    ref("nums"),
    ref("none"),
    "%%item%%",
    "%%ops.b.endpoint.80%%",
    [ref("pairs")],
]
JUNK += [
    {marker: value} for marker in ("__spread__", "__pairs__") for value in (ref("nums"), ref("obj"), 1, [1])
]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def test_whatever_a_field_holds_the_answer_is_a_launch_or_a_clear_refusal():
    check = {"type": "http", "headers": {"A": "b"}, "max_restarts": 1}
    box = container(
        "b",
        ["-c", f"echo {ref('two')}"],
        entrypoint=["sh"],
        env={"A": "b"},
        expose=[80, {"port": "81-82", "health_checks": [check]}],
        restart_policy={"policy": "always"},
        volumes=[{"name": "v", "dest": "/v"}],
        resources=[{"type": "S3", "url": "s3://b/k", "target": "/t", "IAM": {"REGION": "r"}}],
        results={"r": {"regex": ".", "logType": ["stdout"]}},
        depends_on=[{"id": "src.1", "condition": "ready"}],
    )
    talk = chat("c", model="m", messages=[{"role": "user"}], for_each=["x"], priority=1)
    top = {
        "global": {"env": {"G": "g"}, "entrypoint": "sh"},
        "meta": {"system_requirements": {"required_vram": 1}},
    }
    launches = 0
    for ops in ([box], [op("b", env={"A": "b"}, expose={"port": 80}, gpu=True), talk]):
        for holder, key in list(places([*ops, top])):
            original = holder[key]
            for holder[key] in JUNK:
                with suppress(InvalidInput):
                    plan, values = values_for(*ops, **top)
                    for each in plan.ops.values():
                        getattr(launch_args(plan, each, values.lookup), "ports", None)
                    launches += 1
            holder[key] = original
    assert launches > 500


def test_for_each_makes_one_request_for_each_item():
    calls = launched(chat("b", model="m", prompt="Say %%item%%", for_each=ref("sly"), max_tokens=3))
    assert calls.priority == "batch"
    assert calls.requests == [
        {"model": "m", "max_tokens": 3, "messages": [{"role": "user", "content": f"Say {item}"}]}
        for item in RESULTS["sly"]
    ]
    messages = [{"role": "user", "content": "%%item.q%%"}]
    calls = launched(chat("b", model="m", messages=messages, for_each=[{"q": 1}], priority="interactive"))
    assert (calls.priority, calls.requests[0]["messages"][0]["content"]) == ("interactive", "1")
    assert launched(chat("b", model="m", prompt="%%item%%", for_each=ref("none"))).requests == []


X = ref("x")
HOSTILE = "a  b; touch pwned $(touch pwned) `touch pwned` ' \" \\ * $HOME\ntouch pwned #"
SCRIPTS = {
    f"printf %s {X}": "{}",
    f'printf %s "<{X}>"': "<{}>",
    f"printf %s '<{X}>' \"'{X}'\"": "<{0}>'{0}'",
    f"printf %s \"$(printf %s. '{X}')\"": "{}.",
    f'printf %s "`printf %s. {X}`"': "{}.",
    f"# it's {X}\nprintf %s {X}": "{}",
    f"printf %s a#{X} \\{X} ${X}": "a#{0}\\{0}${0}",
    f"cat <<END\nit's {X}\nEND\nprintf %s {X}": "it's {0}\n{0}",
    f"cat <<'END'\n$0 {X}\nEND\nprintf %s '{X}'": "$0 {0}\n{0}",
    f'printf %s "$(case a in a) printf %s. {X};; esac)" {X}': "{0}.{0}",
    f"printf %s \"`cat <<'END'\n{X}.\nEND\n`\"": "{}.",
    f'sh -c "printf %s {X}"': "{}",
    f"sh -c 'printf %s \"<{X}>\"' && printf %s {X}": "<{0}>{0}",
    f"true; env A=1 /bin/sh -e \\\n -c \"printf %s '{X}'\"": "{}",
    f"sh -c 'sh -c \"printf %s {X}\"'": "{}",
    f'printf %s "`sh -c "printf %s. {X}"`"': "{}.",
    f"sh -c 'printf %s \"$1\"' name {X}": "{}",
    f"sh <<END\nprintf %s {X}\nEND": "{}",
    f"cat <<'END' | sh -e\nprintf %s '{X}'\nEND": "{}",
}


def shell_output(cmd, text, folder):
    args = launched(op("b", cmd), results={"x": [text]})
    done = subprocess.run(
        args.argv, env=args.env | {"PATH": "/usr/bin:/bin"}, cwd=folder, capture_output=True
    )
    assert (done.stderr, list(folder.iterdir())) == (b"", [])
    return done.stdout.decode()


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_result_in_a_shell_script_stays_text(script, tmp_path):
    for cmd in (script, ["env", shutil.which("bash") or "sh", "-e", "-c", script]):
        assert shell_output(cmd, HOSTILE, tmp_path) == SCRIPTS[script].format(HOSTILE)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(text=st.text("a '\"`$(){}\\;\n#<%*"), script=st.sampled_from(list(SCRIPTS)))
def test_any_result_stays_text(text, script, tmp_path_factory):
    assert shell_output(script, text, tmp_path_factory.mktemp("sh")) == SCRIPTS[script].format(text)


def test_where_a_variable_would_not_be_safe_the_text_is_checked(tmp_path):
    assert shell_output(f"echo $(( ({X}) + 1 ))", "41", tmp_path) == "42\n"
    with pytest.raises(InvalidInput, match="not a whole number"):
        shell_output(f"echo $(({X}))", "a[$(touch pwned)]", tmp_path)
    with pytest.raises(InvalidInput, match="would end the here-document"):
        shell_output(f"cat <<'END'\n{X}\nEND", "END\ntouch pwned", tmp_path)


@pytest.mark.parametrize(
    "script",
    [
        f"[[ {X} -gt 0 ]] && echo 1",
        f'[[ -n a && 0 -lt "{X}" ]] && echo 1',
        f"a=(0 1); echo ${{a[{X}]}}",
        f"s=01; echo ${{s:{X}:1}}",
        f"a=(0); if [[ ${{a[0]}} -lt {X} ]]; then echo 1; fi",
        f"echo $[{X}]",
        f"let n={X}; echo $n",
        f"bash -c '[[ {X} -gt 0 ]] && echo 1'",
        f'bash -c "echo \\$(( {X} ))"',
    ],
)
def test_every_kind_of_arithmetic_in_bash_takes_only_a_number(script, tmp_path):
    assert shell_output(["bash", "-c", script], "1", tmp_path) == "1\n"
    with pytest.raises(InvalidInput, match="not a whole number"):
        shell_output(["bash", "-c", script], "a[$(touch pwned)]", tmp_path)


def test_what_only_looks_like_arithmetic_takes_any_text(tmp_path):
    script = f"[[ {X} != a ]] && printf %s \"${{n:-{X}}}\" $'\\'{X}\\t'"
    assert shell_output(["bash", "-c", script], HOSTILE, tmp_path) == f"{HOSTILE}'{HOSTILE}\t"


@pytest.mark.parametrize(
    ("script", "reason"),
    [(f"echo {X * 1_001}", "the limit is 1000"), (f"sh -c 'echo {'a' * 100_000} {X * 9}'", "too long")],
    ids=["results", "nested"],
)
def test_a_script_that_would_take_long_to_fill_is_refused(script, reason, tmp_path):
    with pytest.raises(InvalidInput, match=reason):
        shell_output(script, "", tmp_path)


def test_a_shell_that_does_not_inherit_the_text_fails(tmp_path):
    with pytest.raises(AssertionError, match="SLOTWISE_TEXT_1"):
        shell_output(["env", "-i", "/bin/sh", "-c", f"echo {X}"], "lost", tmp_path)


def test_only_a_literal_that_is_the_whole_command_is_run(tmp_path):
    for cmd in (X, f"{X}\n", ["sh", "-c", f"{X}\n"], f'sh -c "{X}"'):
        assert shell_output(cmd, "echo one; echo two", tmp_path) == "one\ntwo\n"
    args = launched(container("b", [f"echo {X}"], entrypoint=["bash", "-c"]), results={"x": ["; ls"]})
    assert (args.cmd, args.env) == (['echo "${SLOTWISE_TEXT_1?}"'], {"SLOTWISE_TEXT_1": "; ls"})


@pytest.mark.parametrize("size", [1, 2, 3, 100])
def test_each_frame_of_a_progress_bar_is_a_line(size):
    output = b"\rloss=3\rloss=2\r\r\n\r\nloss=1\r\nend\r"
    matcher = Matcher({"line": ResultRule(regex=".*")}, results := {})
    for start in range(0, len(output), size):
        matcher.feed("stdout", output[start : start + size])
    matcher.finish()
    assert [line for line in results["line"] if line] == ["loss=3", "loss=2", "loss=1", "end"]


def test_each_line_adds_its_first_match_and_then_its_groups():
    rules = {
        "pair": ResultRule(regex=r"(\w)=(\d)(!)?"),
        "after": ResultRule(regex=r"(?<=name:\s+)\S.*", streams=["stderr"]),
        "never": ResultRule(regex="absent"),
    }
    matcher = Matcher(rules, results := {})
    for byte in b"a=1 b=2\nname: out\nc=3!":
        matcher.feed("stdout", bytes([byte]))
    for byte in "name:   é\r\n".encode():
        matcher.feed("stderr", bytes([byte]))
    matcher.finish()
    assert results == {"pair": ["a=1", "a", "1", "", "c=3!", "c", "3", "!"], "after": ["é"], "never": []}


@pytest.mark.parametrize(
    "pattern",
    ["(?<=ab: ).*", "^ab", "ab?c", "ab*", "ab{0}c", "ab|c", "(?<=ab)?c", "(?i)AB", "(?<=a|c).", "ab(?#x)?"],
)
def test_skipping_lines_by_their_text_loses_no_match(pattern):
    lines = ["ab: 1", "ac", "a", "c", "abc", "xab"]
    matcher = Matcher({"r": ResultRule(regex=pattern)}, results := {})
    matcher.feed("stdout", "\n".join(lines).encode() + b"\n")
    assert results["r"] == [match[0] for line in lines if (match := regex.search(pattern, line))]


def test_results_are_bounded():
    matcher = Matcher({"all": ResultRule(regex=".+")}, {})
    with pytest.raises(InvalidInput, match=r"passes the limit of 16\.0 MiB"):
        for _ in range(300):
            matcher.feed("stdout", b"x" * 65_535 + b"\n")


@pytest.mark.parametrize("ending", [b"\n", b"\r"])
@pytest.mark.parametrize("chunk_bytes", [65_536, 2 * limits.MATCHED_LINE_BYTES])
def test_only_the_start_of_an_overlong_line_is_matched_however_it_arrives(chunk_bytes, ending):
    results = {}
    matcher = Matcher({"end": ResultRule(regex="(?<=x)[a-w]+$|^next")}, results)
    line = b"x" * (limits.MATCHED_LINE_BYTES - 4) + b"kept" + b"cut" * 50_000 + ending
    for first in range(0, len(line), chunk_bytes):
        matcher.feed("stdout", line[first : first + chunk_bytes])
    matcher.feed("stdout", b"next\n")
    assert results == {"end": ["kept", "next"]}
