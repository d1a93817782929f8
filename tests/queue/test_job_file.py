"""Reading a job file, and what its lines then do."""

import codecs
import os
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st

from gpuactors.services.queue import _job_file
from gpuactors.services.queue._input import BadInput, read_file
from gpuactors.services.queue._job_file import JobFile, without_comment
from support import PATIENCE

TEXT = "# A sweep\necho café  # stays\n\n \t\n  # indented\n  echo 'a\u2028b' \\\n  c\t\n"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_job_file(path):
    return JobFile(path, os.getcwd()).read(read_file(path))


def read(data):
    Path("jobs.txt").write_bytes(data.encode() if isinstance(data, str) else data)
    return read_job_file("jobs.txt")


def texts(data):
    return [line.text for line in read(data)]


def bash(*arguments):
    done = subprocess.run(
        ["bash", *arguments], stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE
    )
    return done.returncode, done.stdout.decode()


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [TEXT, TEXT.rstrip()], ids=["ended", "unended"])
def test_a_file_reads_the_same_however_it_was_saved(text, encoding, end):
    lines = read(text.replace("\n", end).encode(encoding))
    expected = [(2, "echo café  # stays"), (6, "echo 'a\u2028b' c")]
    assert [(line.position, line.text) for line in lines] == expected


def test_bytes_that_are_not_utf8_reach_the_shell_unchanged():
    assert os.fsencode(read(b"cat caf\xe9")[0].argv[-1]) == b"cat caf\xe9"


def test_files_with_marks_can_be_joined():
    assert texts((codecs.BOM_UTF8 + b"a\n") * 2) == ["a", "a"]


@pytest.mark.parametrize(
    ("text", "needs"),
    [
        ("a  #ga gpus=2 memory=1G name=big", {"gpus": 2, "memory": 1 << 30, "name": "big"}),
        ("a # why #ga after=b,c after=d # why not", {"after": ["b", "c", "d"]}),
        ("a # GA: priority=-1 run_limit=1m", {"priority": -1, "run_limit": 60}),
        ("a &&  #ga retries=1\n b #ga preempt", {"retries": 1, "preempt": True}),
        ("a '#ga gpus=2' b#ga #gain=2", {}),
        ("# b #ga gpus=2\na", {}),
    ],
)
def test_a_comment_gives_a_lines_needs(text, needs):
    assert [line.needs for line in read(text)] == [needs]


@pytest.mark.parametrize(
    "text",
    [
        *(f"b #ga {words}" for words in ("gpu=2", "gpus", "gpus=-1", "gpus=1 gpus=2", "name=7")),
        *("b #ga memory=40", "b #ga preempt=no", "b #ga name='x", "#ga gpus=2\nb"),
    ],
)
def test_a_mistyped_need_is_refused_with_its_line(text):
    with pytest.raises(BadInput, match=r"line 2 of jobs.txt has a .*#ga comment"):
        read(f"a\n{text}")


def test_only_a_real_comment_is_left_out_of_a_lines_identity():
    texts = "a  # b # c", "a '# b'", "a $# b#c", "a '"
    assert list(map(without_comment, texts)) == ["a", *texts[1:]]


def test_a_file_that_grows_is_read_on_from_where_it_was():
    file = JobFile("jobs.txt", os.getcwd())
    data = b"set -e\na"
    assert len(file.read(data)) == 1
    with pytest.raises(BadInput, match="joined its last line"):
        file.read(data + b"b\n")
    assert file.read(data + b"\nb", is_complete=False) == []
    with pytest.raises(BadInput, match="line 4 of"):
        file.read(data + b"\nb\ncd x\n")
    assert [(one.position, one.argv[-1]) for one in file.read(data + b"\nb\n")] == [
        (3, "set -e; b")
    ]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("train \\\n    --lr 1 \\\n    --seed 2\nb", ["train --lr 1 --seed 2", "b"]),
        ("train --name=a\\\nb", ["train --name=ab"]),
        ('train "a \\\n  b"', ['train "a   b"']),
        ("train \\\n\nb \\", ["train", "b"]),
        ("train &&  # then\n\n  score |\n  tee log\nb", ["train && score | tee log", "b"]),
        ("# train \\\na # train \\\nb", ["a # train \\", "b"]),
        ("#!/bin/bash\n#SBATCH --gpus=1\nset -euxo pipefail\nset +x\na\nwait", ["a"]),
        ("a\nexit 0\n# done\n", ["a"]),
    ],
)
def test_continued_lines_are_joined_and_a_scripts_frame_is_passed_over(data, expected):
    assert texts(data) == expected


def test_options_that_change_what_a_line_runs_reach_the_lines_after_them():
    lines = read("echo $NOT_SET\nset -eu\necho $NOT_SET\nfalse; echo\nset +o errexit\nfalse; echo")
    assert [bash("-c", line.argv[-1])[1] for line in lines] == ["\n", "", "", "\n"]


def test_a_shebangs_options_reach_every_line():
    (line,) = read("#!/bin/bash -ex\nfalse; echo")
    assert bash("-c", line.argv[-1]) == (1, "")


@pytest.mark.parametrize("first", ["cd v2 && a", "cd 'v2'; a", "pushd v2 && cd . && a"])
def test_a_line_that_a_script_would_run_in_an_earlier_lines_folder_is_refused(first):
    Path("v2").mkdir()
    Path("v2/train.py").touch()
    with pytest.raises(BadInput, match=r"line 3 .* train\.py, which is in v2.* line 1 holds"):
        read(f"{first}\npython other.py\npython train.py")
    assert len(read(f"{first}\ncd v2 && python train.py")) == 2
    for returns in f"({first})", f"{first} && cd ..", f"{first} && cd -", f"{first} && popd":
        assert len(read(f"{returns}\npython train.py")) == 2


REFUSED = {
    "only changes the state": [
        *("seed=7", "seeds=(1 2 3)", "OUT=$(date | tr a b) # x", "export A=1 B=2", "cd data"),
        *("source env.sh", ". ./env.sh", "conda activate x", "module load cuda", "ulimit -n 99"),
        *("alias t='python t.py'", "f() { python t.py; }", "function f { a; }", "((i++))"),
        *("cd v2 && export MODE=new", "mkdir -p a && cd a", "cd a || { echo no; exit 1; }"),
        *('eval "$(conda shell.bash hook)"', '[ -z "$A" ] && A=1', ': "${A:=1}"', "set -- a b"),
        *("exec > log 2>&1", "if true; then A=1; fi", "set -e; cd a", "trap 'a' EXIT"),
    ],
    "not a whole command": [
        *("for i in 1 2; do\n a $i\ndone", "for i in 1 2\ndo a\ndone", "while true; do\n a\ndone"),
        *("if false; then\n a\nfi", "case $A in\n a) b;;\nesac", "f() {\n a\n}", "f()\n{ a; }"),
        *(": '\na\n'", ": <<'END'\na\nEND", "cat > a <<END\nb\nEND", 'a "b\nc"', "a $(b\nc)"),
        *("(\n a\n)", "{ a\n}", "seeds=(\n1\n)", "done", "a `b", "a 'b \\\nc'", "a &&", "a |"),
    ],
    "chooses its own GPU": [
        *(
            "CUDA_VISIBLE_DEVICES=0 a",
            "A=1 CUDA_VISIBLE_DEVICES=$GPU a",
            "env -u CUDA_VISIBLE_DEVICES a",
        ),
        *("export CUDA_VISIBLE_DEVICES='0,1'; a", "cd b && nohup env CUDA_VISIBLE_DEVICES=1 a"),
        *("bash -c 'CUDA_VISIBLE_DEVICES=1 a'", "CUDA_VISIBLE_DEVICES=1 echo a"),
    ],
    "ends in &": ["nohup a > log 2>&1 &", "a & # the first", "(a; b) &"],
    "waits for earlier lines": ["wait\na", "wait && a"],
    "would end a script": ["exit\na", "exit 1\na"],
    "a piece of a command": ["a \\ \n b", "--lr 1"],
    "has no arguments": ["a $1", 'a "${2}"', "a $(dirname $0)"],
    "of the line before": ["if [ $? = 0 ]; then a; fi", 'echo "$!"'],
    "not valid in bash": ["a >", "a; ; b", "if a; fi", "a (b)"],
    "nested too deeply": ["a " + "$( " * 2000],
    "longer than 131,071 bytes": ["é" * 65536],
}


@pytest.mark.parametrize(
    ("data", "words"),
    [pytest.param(one, words, id=one[:40]) for words, some in REFUSED.items() for one in some],
)
def test_a_line_that_would_be_misread_is_refused_by_its_number(data, words):
    with pytest.raises(BadInput, match=f"line 4 of jobs.txt .*{words}"):
        read(f"first \\\n  line & wait\n\n{data}")


@pytest.mark.parametrize("first", ["seed=7; a $seed", "for seed in 1 2; do a $seed; done"])
def test_a_variable_that_only_an_earlier_line_sets_is_refused(first):
    assert len(read(f"{first}\n{first}")) == 2
    with pytest.raises(BadInput, match=r"line 2 .* uses \$seed, which line 1 sets"):
        read(f'{first}\nb "out/${{seed}}"')


@pytest.mark.parametrize(
    "text",
    [
        *(r"echo \\", r"echo \&", "echo 'a & #b'", "a#b 'c | d' \"it's\" $'it\\'s' # it's"),
        *("cd a && b && cd ..", "export A=1; b", "A=1 b", "source env.sh && a", "(source a.sh)"),
        *("for i in 1 2; do a $i; done", "f() { a $1; }; f 2", "a; s=$?; exit $s", "a <<< b"),
        *('a ${1:-7} "$@"', "awk '{print $1}'", "a $((1 << 2)) seed=7 done for", "./cd", "exec a"),
        *("case $A in a|b) c;; (d) e;; esac", "[[ a =~ (b|c) || -e d ]] && e", "a &> log"),
        *("CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES%,*} a", "CUDA_VISIBLE_DEVICES= a"),
        "CUDA_VISIBLE_DEVICES=$(cut -d, -f1 <<< $CUDA_VISIBLE_DEVICES) a",
        *("echo CUDA_VISIBLE_DEVICES=0", "a --note 'CUDA_VISIBLE_DEVICES=0 <<b; cd c &'"),
        *("a # CUDA_VISIBLE_DEVICES=0 a &", "a & kill $!", "echo why; exit 3", "settle a"),
    ],
)
def test_a_line_that_stands_alone_reaches_bash_as_it_is(text):
    assert [(line.text, line.argv[-1]) for line in read(f"{text}\n{text}")] == [(text, text)] * 2


@pytest.mark.parametrize(
    ("text", "status", "printed"),
    [
        ("(exit 3) | tee log # why", 3, ""),
        ("false | cat && echo next", 1, ""),
        ("false | cat || echo handled", 0, "handled\n"),
        ("yes | head -1 && echo next", 0, "y\nnext\n"),
        ("set -e; a=$(yes | head -1); echo $a; false | cat; echo next", 1, "y\n"),
        ("false | yes | head -1", 1, "y\n"),
        ("for i in 1 2; do false | cat; done", 1, ""),
        ("false | while read a; do echo; done && echo next", 1, ""),
        ("if false | true; then echo as in bash; fi", 0, "as in bash\n"),
        ("false | cat; echo ${PIPESTATUS[@]}", 0, "1 0\n"),
        ("(exit 3) & true & wait; echo both ended", 3, "both ended\n"),
        ("(true & false | cat & wait)", 1, ""),
        ("(sleep 0.05; echo late; exit 4) >&1 & echo soon > log", 4, "late\n"),
        ("sleep 600 & echo used; kill $!", 0, "used\n"),
        ("sleep 600 & echo $! | xargs kill", 0, ""),
        ("(exit 3) & echo $! > pid; wait", 3, ""),
    ],
)
def test_a_line_fails_if_a_stage_of_a_pipeline_or_its_background_work_does(text, status, printed):
    assert bash("-c", read(text)[0].argv[-1]) == (status, printed)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "no commands"),
        (b"# only\n\nset -e", "no commands"),
        ("echo a".encode("utf-16-le"), "not text"),
        ("echo a".encode("utf-16")[:-1], "not text"),
    ],
)
def test_a_file_with_no_command_to_read_is_refused(data, words):
    with pytest.raises(BadInput, match=words):
        read(data)


def test_unreadable_and_endless_files_are_refused(monkeypatch):
    with pytest.raises(BadInput, match=r"cannot read absent: No such file"):
        read_job_file("absent")
    with pytest.raises(BadInput, match="Is a directory"):
        read_job_file(".")
    with pytest.raises(BadInput, match="larger than 64 MiB"):
        read_job_file("/dev/zero")
    monkeypatch.setattr(_job_file, "_MOST_COMMANDS", 2)
    assert len(read("a\nb")) == 2
    with pytest.raises(BadInput, match="more than 2 commands"):
        read("a\nb\nc")


def test_reading_executes_nothing(monkeypatch):
    Path("startup").write_text("touch a")
    monkeypatch.setenv("BASH_ENV", "startup")
    read("set +n; touch b\necho $(touch c) `touch d` <(touch e) > f\n: ${a[$(touch g)]}")
    assert sorted(os.listdir()) == ["jobs.txt", "startup"]


# Files made at random, against bash.

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=list(HealthCheck),
)
SAY = "printf '<%s>' "


def combined(forms, parts):
    return st.builds(str.format, st.sampled_from(forms), parts, parts)


arguments = st.sampled_from(
    [
        *("a", "a#b", "done", "seed=7", r"\'", r"\#", r"\|", "'a | b'", "'\"'", '"it\'s # &"'),
        *(r"$'\''", '"$(echo "a\'b" | cat)"', "$((1 | 2 << 1))", '"${unset:-a | b}"', "`echo a`"),
        *("\\\n  b", "a\\\nb", '"a \\\n b"', "2>&1", "<<< a", "{a,b}", "}"),
    ]
)
simple = st.lists(arguments, max_size=3).map(lambda words: SAY + " ".join(words))
commands = st.recursive(
    simple | st.just("false"),
    lambda parts: combined(
        [
            *("{} && {}", "{} ||\n\n {}", "{} && # it's\n{}", "{}; {}", "{} | cat", "{} |\n cat"),
            *("( {} )", "{{ {}; }} 2>&1", "for i in 1 2; do {}; done", "a=$( {} ) && {}"),
            *("if true; then {}; else {}; fi", "case b in a|b) {};; *) {};; esac"),
            *("[[ a < b || c ]] && {}", "(f() {{ {}; }}; f)", "({}) | (cat; {})"),
        ],
        parts,
    ),
    max_leaves=5,
)


@seeded
@given(commands, st.sampled_from(["", " # it's \\", ";"]))
@example(f"{SAY}a || for i in 1 2; do false; done", "")
@example(f"((false) | {SAY}a) | cat", "")
def test_any_whole_command_runs_as_under_bash_with_pipefail(command, end):
    (line,) = read(f"{command}{end}\n")
    assert bash("-c", line.argv[-1]) == bash("-o", "pipefail", "jobs.txt")


pieces = st.sampled_from(
    [
        *(SAY + "a", SAY + "$v", SAY + '"${PWD##*/}"', "\n" + SAY + "b", "\n", "\n", "\n", " "),
        *("\\", "\\\n", "'", '"', " #", " && ", " || ", ";", " (", ")", "{ ", "; }", " $(", "`"),
        *("\nv=1\n", "\nexport v=2\n", "\ncd /\n", "\nset -f\n", "\nexit\n", "\nwait\n"),
        *("\nif false; then ", "\nfi", "; fi", "\nfor v in 1 2; do ", "\ndone", "; done"),
        *("\n: <<END\n", "\nEND\n", "\n: '\n"),
    ]
)


@settings(seeded, max_examples=4 * seeded.max_examples)
@given(st.lists(pieces, max_size=8))
def test_any_file_is_refused_or_prints_what_bash_would(parts):
    # An `exit` that continues a job's line ends that job, as it is meant to.
    assume(not re.search(r"(&& |\|\| |\\)(\s|\\\n|#.*)*\nexit", "".join(parts)))
    try:
        lines = read(f"{SAY}first{''.join(parts)}\n{SAY}$v $PWD\n")
    except BadInput:
        return
    printed = "".join(bash("-c", line.argv[-1])[1] for line in lines)
    assert printed == bash("jobs.txt")[1]
