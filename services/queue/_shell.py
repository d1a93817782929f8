"""What one line of bash consists of, and the script that runs it. Nothing here executes a line.

Bash judges a line's syntax but does not show its structure, so `ShellLine` finds that. It reads
valid lines as bash does, and may pass invalid ones, which `first_syntax_error` then finds.
"""

from __future__ import annotations

import bisect
import itertools
import re
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

Scope = Literal["own", "subshell", "inner"]
"""Where a command runs: in the line's shell, in `( )`, or in a substitution or a function."""
_Edit = tuple[int, int, str]  # A span of the source, and what replaces it.


def _run_of(ends: str, *others: str) -> re.Pattern[str]:
    """Text up to one of the characters `ends`, or to a quote or an expansion that needs a look."""
    plain = rf"""[^{ends}'"\\$`\n]+""", r"'[^'\n]*'", r'"[^"\\$`\n]*"', r"\\.#?"
    return re.compile(f"(?:{'|'.join(plain + others)})*")


_HASH_IN_WORD = r"(?<![ \t])(?<![ \t]\\\n)#"
_REDIRECTS = r"<<<|<(?![<(])[&>]?|&?>(?!\()[>&|]?"
_WORD = _run_of(r" \t|&;()<>#", _HASH_IN_WORD)
_ARGUMENTS = _run_of("|&;()<>#", _HASH_IN_WORD, _REDIRECTS)
_IN_BRACES, _IN_PARENTHESES = _run_of("}"), _run_of("()")
_IN_TEST = _run_of(r"\]", r"(?<![ \t)])\]", r"\](?!\])")
_IN_QUOTES = re.compile(r"""(?:[^"\\$`\n]+|\\.|\$(?='))*""")
_SPECIAL = re.compile(
    r"""\\\n|<<(?!<)|\$\(\(?|[<>]\(|(?<==)\(|\$'(?:[^'\\\n]|\\.)*'|`(?:[^`\\\n]|\\[\s\S])*`|["'`]"""
    r"|\$\{(?:[#!](?=\w))?(?P<braced>\w+|[!?])?(?P<default>:?[-+])?|\$(?P<bare>[^\W\d]\w*|[\d!?$])?"
)
_SEPARATOR = re.compile(
    r"&&|\|[|&]?|;;?&?|&(?!>)|[)\n]|(?:then|do|else|elif|fi|done|esac|\})(?=[ \t\n;&|()<>])"
)
_KEYWORD = re.compile(
    r"\(\(?|(?:if|while|until|for|select|case|\{|\[\[|!|time(?: +-p)?)(?=[ \t\n(])"
    r"|function[ \t]+[\w:.-]+(?: *\( *\))?|[\w:.-]+[ \t]*\([ \t]*\)"
)
_CLOSERS = {"if": "fi", "{": "}"} | dict.fromkeys(("while", "until", "for", "select"), "done")
_BLANKS, _COMMENT = re.compile(r"[ \t]*"), re.compile("#.*")
_EMPTY_LINES = re.compile(r"(?:[ \t\n]|\\\n|#.*)*")
_REDIRECTION = re.compile(rf"\d*(?:{_REDIRECTS})[ \t]*")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*(?:\[.*\])?\+?=")

# With `pipefail`, `yes | head -1 && train` would never train. 141 is death by SIGPIPE.
_PIPELINE_STATUS = (
    "_ga_status() { local stage worst=${!#}; for stage; do "
    "case $stage in 0|141) ;; *) worst=$stage;; esac; done; return $worst; }; "
)
# Bash's own `wait` succeeds whatever became of the commands that it waited for.
_WAIT = (
    "wait() { local pid; for pid in ${_ga_started[BASHPID]-}; do builtin wait $pid || _ga_failed=$?"
    "; done; _ga_started[BASHPID]=; return ${_ga_failed-0}; }; "
)
# See `Child.only_waits`: from `exec </` on, the pool's rule for what a job leaves running applies.
_WAIT_AT_END = "\n_ga_last=$?; [ $_ga_last = 0 ] || exit $_ga_last; exec </; wait"
_MANAGES_JOBS = re.compile(
    r"(?:.*[\s/'\"])?p?kill(?:all)?(?!\S)|(?:trap|disown|jobs)\b|wait +[-%$\d\"]"
)


class Incomplete(Exception):
    """The line needs other lines to make a command. The text says what it lacks."""


class SimpleCommand(NamedTuple):
    """As written. `words` is `text` from the program's name on, so empty for an assignment."""

    text: str
    words: str
    scope: Scope
    is_fallback: bool = False  # Whether it follows `||`.


class ShellLine:
    """The line that begins at `start`, with those that continue it. `source` ends in two newlines.

    Attributes:
        end: Where the next line begins.
        commands: Its simple commands, the heads of its `for` loops, and "function" for each that
            it defines.
        variables: Each that it expands, such as "HOME", "1" or "?", with the number of commands
            that came before its first use. Arguments that have a default are left out.
        comments: Each with its `#`.
        last_separator: The one that ends its last command, such as "&".
    """

    def __init__(self, source: str, start: int = 0) -> None:
        self.commands: list[SimpleCommand] = []
        self.variables: dict[str, int] = {}
        self.last_separator = ""
        self.comments: list[str] = []
        self._source, self._start, self.end = source, start, start
        self._joins: list[_Edit] = []
        self._pipelines: list[tuple[int, int, bool]] = []  # Spans, and whether `&` follows.
        self._backgrounds: list[int] = []  # Where each `&` ends.
        self._list("\n", "own")

    def joined(self) -> str:
        return self._edited(self._joins)

    def script(self) -> str:
        """The line, made to fail if any stage of a pipeline does, or anything begun with `&`.

        A line that looks after either of these itself keeps bash's rule for it.
        """
        if not (self._pipelines or self._backgrounds):
            return self.joined()
        manages = any(_MANAGES_JOBS.match(command.words) for command in self.commands)
        edits, before, after = list(self._joins), "", ""
        for start, end, is_background in self._pipelines:
            if not ("PIPESTATUS" in self.variables or (is_background and manages)):
                edits += (start, start, "{ "), (end, end, '; _ga_status "${PIPESTATUS[@]}"; } ')
                before = _PIPELINE_STATUS
        if self._backgrounds and not manages:
            edits += [(at, at, ' _ga_started[BASHPID]+=" $!"; ') for at in self._backgrounds]
            before, after = before + _WAIT, _WAIT_AT_END
        return before + self._edited(sorted(edits)) + after

    def _edited(self, edits: Iterable[_Edit]) -> str:
        pieces: list[str] = []
        at = self._start
        for start, end, text in edits:
            pieces += self._source[at:start], text
            at = end
        return "".join(pieces) + self._source[at : self.end - 1]

    # Each method below reads from `end`, and moves it on.

    def _list(self, closer: str, scope: Scope, is_condition: bool = False) -> None:
        start, end, is_pipeline = -1, -1, False
        while True:
            self._skip_blanks()
            if comment := self._take(_COMMENT):
                self.comments.append(comment)
            if not (separator := self._take(_SEPARATOR)):
                start = self.end if start < 0 else start
                self._command(scope)
                end = self.end
                continue
            if separator in ("|", "|&"):
                is_pipeline = True
            elif start >= 0:
                if is_pipeline and not is_condition and self._source[start] != "!":
                    self._pipelines.append((start, end, separator == "&"))
                start, is_pipeline, self.last_separator = -1, False, separator
            if separator == closer:
                return
            if separator in ("|", "|&", "&&", "||"):
                self._join_next_line(separator)
            elif separator == "&":
                self._backgrounds.append(self.end)
            elif separator in (";;", ";&", ";;&"):
                self._case_pattern()
            elif separator in ("then", "do", "else", "elif") and closer in ("fi", "done"):
                is_condition = separator == "elif"
            elif separator == "\n":
                raise Incomplete(f"it lacks its `{closer}`")
            elif separator != ";":
                raise Incomplete(f"its `{separator}` belongs to an earlier line")

    def _command(self, scope: Scope) -> None:
        start = self.end
        if (keyword := self._take(_KEYWORD)) == "((" and not self._is_arithmetic():
            keyword, self.end = "(", start + 1
        if not keyword:
            self._simple_command(scope)
            if self.end == start:
                raise Incomplete("it stops short")
        elif keyword in _CLOSERS:
            if keyword in ("for", "select"):
                self.end = start
                self._simple_command(scope)
            self._list(_CLOSERS[keyword], scope, keyword in ("if", "while", "until"))
        elif keyword == "(":
            self._list(")", "subshell" if scope == "own" else scope)
        elif keyword == "case":
            self._case_pattern()
            self._list("esac", scope)
        elif keyword in ("((", "[["):
            if keyword == "((":
                self._parentheses(2)
            else:
                self._read(_IN_TEST, "]]")
            text = self._source[start : self.end]
            self.commands.append(SimpleCommand(text, text, scope))
        elif keyword.endswith(")") or keyword.startswith("function"):
            self.commands.append(SimpleCommand(keyword, "function", scope))
            self._skip_blanks()
            self._command("inner")

    def _is_arithmetic(self) -> bool:
        """After `((`: whether both close together. Otherwise they begin two subshells."""
        trial = ShellLine("\n\n")
        trial._source, trial.end = self._source, self.end
        trial._parentheses(1)
        return self._source[trial.end] == ")"

    def _simple_command(self, scope: Scope) -> None:
        start, assigns, is_fallback = self.end, False, self.last_separator == "||"
        while True:
            word = self.end
            redirects = self._take(_REDIRECTION)
            self._read(_WORD)
            if not redirects and not _ASSIGNMENT.match(self._source, word, self.end):
                break
            assigns = assigns or not redirects
            self._skip_blanks()
        self._read(_ARGUMENTS)
        if (words := self._source[word : self.end].replace("\\\n", "").rstrip()) or assigns:
            text = self._source[start : self.end].replace("\\\n", "")
            self.commands.append(SimpleCommand(text, words, scope, is_fallback))

    def _case_pattern(self) -> None:
        self._skip_blanks()
        if not self._source.startswith("esac", self.end):
            self._read(_IN_PARENTHESES)
            self.end += self._source.startswith("(", self.end)
            self._read(_IN_PARENTHESES, ")", lacking="`esac`")

    def _parentheses(self, depth: int) -> None:
        while depth:
            self._read(_IN_PARENTHESES)
            if (found := self._source[self.end]) == "\n":
                raise Incomplete("it lacks its `)`")
            depth += 1 if found == "(" else -1
            self.end += 1

    def _read(self, plain: re.Pattern[str], closer: str = "", lacking: str = "") -> None:
        """Pass over `plain` text, with the quotes and expansions in it, and then `closer`."""
        while True:
            self._take(plain)
            if closer and self._source.startswith(closer, self.end):
                self.end += len(closer)
                return
            if not (special := _SPECIAL.match(self._source, self.end)):
                break
            self.end = special.end()
            self._special(special, is_between_words=plain is _ARGUMENTS)
        if closer:
            raise Incomplete(f"it lacks its {lacking or f'`{closer}`'}")

    def _special(self, special: re.Match[str], is_between_words: bool) -> None:
        text, name = special[0], special["braced"] or special["bare"]
        if name and not (name.isdigit() and special["default"]):
            self.variables.setdefault(name, len(self.commands))
        if text == "\\\n":
            before = self._source[max(special.start() - 2, 0) : special.start()]
            if is_between_words and before.endswith(" ") and before != "\\ ":
                self._take(_BLANKS)
            self._joins.append((special.start(), self.end, ""))
        elif text == '"':
            self._read(_IN_QUOTES, '"', lacking="closing quote")
        elif text.startswith("${"):
            self._read(_IN_BRACES, "}")
        elif text in ("$(", "<(", ">("):
            self._list(")", "inner")
        elif text in ("$((", "("):
            self._parentheses(text.count("("))
        elif text == "<<":
            raise Incomplete("it begins a here-document")
        elif text in ("'", "`"):
            raise Incomplete("it lacks its closing quote")

    def _skip_blanks(self) -> None:
        self._take(_BLANKS)
        while self._source.startswith("\\\n", start := self.end):
            self.end += 2
            self._take(_BLANKS)
            self._joins.append((start, self.end, " " * (self._source[start - 1] != " ")))

    def _join_next_line(self, operator: str) -> None:
        start = self.end
        if "\n" in (gap := self._take(_EMPTY_LINES)):
            self.comments += _COMMENT.findall(gap.partition("\n")[0])
            self._joins.append((start, self.end, " "))
        if self.end == len(self._source):
            raise Incomplete(f"nothing follows its `{operator}`")

    def _take(self, pattern: re.Pattern[str]) -> str:
        if (match := pattern.match(self._source, self.end)) is None:
            return ""
        self.end = match.end()
        return match[0]


def first_syntax_error(bash: str, scripts: Sequence[str]) -> tuple[int, str] | None:
    """The index of the first script that bash cannot parse, and what it says."""
    # From a pipe, bash would read one byte at a time.
    with tempfile.TemporaryFile() as file:
        file.writelines(f"{{ {one}\n}}\n".encode(errors="surrogateescape") for one in scripts)
        file.seek(0)
        said = subprocess.run([bash, "-n"], stdin=file, capture_output=True, env={}).stderr
    if not (error := re.search(r"line (\d+): (.*)", said.decode(errors="replace"))):
        return None
    last_lines = list(itertools.accumulate(script.count("\n") + 2 for script in scripts))
    return min(bisect.bisect_left(last_lines, int(error[1])), len(scripts) - 1), error[2]
