"""Finds the cause of a failed run in its output, and words it on one line."""

from __future__ import annotations

import re
import signal
import textwrap
from typing import TYPE_CHECKING

from . import tracebacks
from .tracebacks import Line, Traceback

if TYPE_CHECKING:
    from .process import RunFailed

LONGEST = 1000  # characters of one exception's message
# Errors that only pass on another process's failure.
SYMPTOM = re.compile(
    r"initialization failed(?:\. See| due to an exception)|Engine process (?:failed to start|died)|Executor failed"
    r"|Engine(?:Dead|Generate)Error|Background loop|Worker failed with error|[:\s]cancelled$|worker died"
    r"|Connection (?:closed|reset) by peer|died (?:unexpectedly|with exit code)|server? did not start"
    r"|^(?:PeerError|EOFError|BrokenPipeError|CancelledError|KeyboardInterrupt|SystemExit)\b"
)
# How vLLM and multiprocessing introduce an exception that ends a worker, an engine or a call to one.
FATAL = re.compile(
    r"failed to start|hit an exception|fatal error|Exception in worker|Error executing method|Invocation of"
    r"|background task failed|^Process \S+:$"
)
SHUTDOWN = re.compile("(?i)shut|kill|terminat")
HARMLESS = re.compile(r"Exception ignored|--- Logging error")
DEATH = re.compile(
    r"(?:Worker|Engine core)(?: proc)? (?P<name>\S+)(?: pid \d+)? died(?:.*exit code:? (?P<code>-?\d+))?"
    r"|Failed core proc\(s\): \{'(?P<core>\w+)': (?P<core_code>-\d+)"
)
NATIVE_CRASH = re.compile(r"(?:Fatal Python error|\s+what\(\)): +(.*)")
PYDANTIC_HEAD = re.compile(r"(ValidationError: )?\d+ validation errors? for \S+\n")
PYDANTIC_ITEM = re.compile(
    r"^(?:(\S+)\n)?  (?:Value error, |Assertion failed, )?(\S(?s:.*?)) \[type=(\w+), input_value=(.*), input_type=.*\]",
    re.MULTILINE,
)
# Padding's refusal. All workers raise it at once, so on old releases their tracebacks are interleaved past reading.
REFUSAL = re.compile(r"Refusal: .*? does not start: .*? fit its counts: [\d, ]+\.")
SILENT_DEATH = "a process of the engine ended without an error, as when the system kills it for lack of memory"


def cause(failure: RunFailed) -> str:
    """Return why a run failed: the error of the process that failed first, not the front end's report of it."""
    if failure.hung:
        found = in_log(failure.log)
        return f"{failure}, after {found}" if found else str(failure)
    return explain(str(failure), failure.log)


def in_log(log: str) -> str:
    """Return why the processes that wrote `log` failed, or "" if it shows no failure."""
    return explain("", log)


def explain(raised: str, log: str) -> str:
    """Return the cause of a failure, given its log and what the outermost process raised, if that is known."""
    lines = tracebacks.lines_of(log)
    errors = [each for each in tracebacks.find(lines) if not _is_harmless(each)]
    real = [each for each in errors if not is_symptom(each.message)]
    raised = _one_line(re.sub(r"^RuntimeError: rank \d+: (?=\w+: )", "", raised))

    if refusal := _usage_error(lines):
        return refusal
    if refused := REFUSAL.search(log):
        return refused[0]
    for error in real:
        if error.level == "CRITICAL" or FATAL.search(error.intro):
            return _describe(error)
    if death := _death(lines[: real[-1].position] if real else lines):
        return death
    if raised and not is_symptom(raised):
        same = [error for error in real if raised.startswith(_one_line(error.message))]
        return _describe(same[-1], raised) if same else raised
    if real and not _is_survived(lines[real[-1].position :]):
        return _describe(real[-1])
    if death := _death(lines):
        return death
    if any(re.search("initialization failed|Engine process failed", error.message) for error in errors):
        return SILENT_DEATH
    return raised or next((_describe(error) for error in errors if error not in real), "")


def is_symptom(message: str) -> bool:
    """Return whether an error, as "Type: message", only reports that another process has failed."""
    return bool(SYMPTOM.search(message))


def ending(exit_code: int) -> str:
    """Describe how a process ended. A negative code is a signal's number, as in subprocess."""
    if -exit_code not in set(signal.Signals):
        return f"exited with code {exit_code}"
    hint = ", as when the system runs out of memory" if -exit_code == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-exit_code).name}{hint}"


def without_pydantic(message: str) -> str:
    """Replace pydantic's report by its sentences, which it buries among the input, error codes and links."""
    head = PYDANTIC_HEAD.search(message)
    if not head:
        return message
    sentences = []
    for name, text, kind, value in PYDANTIC_ITEM.findall(message[head.end() :]):
        shows_value = name and kind not in ("value_error", "missing")
        sentences.append(f"{name}: " * bool(name) + text + f" (got {value})" * bool(shows_value))
    return message[: head.start()] + "ValueError: " * bool(head[1]) + "; ".join(sentences) if sentences else message


def without_values(refusal: str) -> str:
    """Remove the values of unknown options from argparse's refusal: a mistyped --api-key has a secret one."""
    start, found, words = refusal.partition("unrecognized arguments: ")
    if not found:
        return re.sub(r"(ambiguous option: [^=\s]+)=.*( could match)", r"\1\2", refusal)
    options = [word.partition("=")[0] for word in words.split() if re.match(r"--?[a-zA-Z]", word)]
    return start + found + (" ".join(options) or "a value that belongs to no option")


def _is_harmless(error: Traceback) -> bool:
    return error.level in ("DEBUG", "INFO", "WARNING") or bool(HARMLESS.match(error.intro))


def _is_survived(lines: list[Line]) -> bool:
    """Return whether progress follows the exception that `lines` begin with, unless its own process shuts down next."""
    later = [line for line in lines if line.level == "INFO"]
    own = next((line.text for line in later if line.process == lines[0].process), "")
    return not SHUTDOWN.search(own) and any(not SHUTDOWN.search(line.text) for line in later)


def _usage_error(lines: list[Line]) -> str:
    """Return argparse's refusal, which has no traceback. A compiler's ": error: " has no usage before it."""
    usage = next((n for n, line in enumerate(lines) if line.text.startswith("usage: ")), len(lines))
    return next((without_values(line.text) for line in lines[usage:] if ": error: " in line.text), "")


def _death(lines: list[Line]) -> str:
    """Describe the first process that ended without a Python exception."""
    for line in lines:
        if crash := NATIVE_CRASH.match(line.text):
            return f"a process crashed: {crash[1]}"
        if death := DEATH.search(line.text):
            code = death["code"] or death["core_code"]
            if code != str(-signal.SIGTERM):  # which is how vLLM itself ends a process
                return f"{death['name'] or death['core']} {ending(int(code)) if code else 'died without an error'}"
    return ""


def _describe(error: Traceback, message: str = "") -> str:
    """Word an exception, with the first of its chain if that adds anything."""
    text, first, link = message or _one_line(error.message), error, ""
    if text.rstrip(":").isidentifier() and error.statement:  # such as a bare assert
        text = f"{text.rstrip(':')} at `{error.statement}` ({error.place})"
    while first.earlier and first.earlier.lines:
        first, link = first.earlier, first.link
    if first is error or _one_line(first.message).partition(": ")[2].rstrip(".") in text and ": " in first.message:
        return text
    return f"{text} ({link} {_describe(first)})"


def _one_line(message: str) -> str:
    return textwrap.shorten(without_pydantic(message), LONGEST, placeholder=" ...")
