"""The results of `verify` as JUnit XML."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from . import report
from .comparison import Row

PROPERTY_NAMES = {"calls split": "calls divided", "calls unsplit": "calls run whole"}  # these are public


class JUnitFile:
    """A report that holds an error from the start, so that no earlier result outlasts a run that is cut short."""

    def __init__(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Without O_NONBLOCK, a named pipe that nobody reads would block for ever.
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666)
        except OSError as error:
            raise ValueError(f"--junit {path} can't be written: {error.strerror}") from None
        os.set_blocking(descriptor, True)
        self._file, self._is_regular = os.fdopen(descriptor, "wb"), path.is_file()
        if self._is_regular:
            self.write([], ["verify: it did not finish"], None)

    def write(self, rows: Sequence[Row], errors: Sequence[str], changed: Sequence[str] | None) -> None:
        """Replace the report. `changed` is None if the installed files were not checked."""
        if self._is_regular:
            self._file.seek(0)
            self._file.truncate()
        ElementTree.ElementTree(_suite(rows, errors, changed)).write(self._file, "utf-8", xml_declaration=True)
        self._file.flush()


def _suite(rows: Sequence[Row], errors: Sequence[str], changed: Sequence[str] | None) -> ElementTree.Element:
    suite = ElementTree.Element("testsuite", name="vlm-tp-patch verify")

    def add(name: str, seconds: float = 0, kind: str = "", message: str = "", text: str = "") -> ElementTree.Element:
        test = ElementTree.SubElement(suite, "testcase", classname="verify", name=_clean(name), time=f"{seconds:.1f}")
        if kind:
            ElementTree.SubElement(test, kind, message=_clean(message)).text = _clean(text)
        return test

    for row in rows:
        outcome = row.patched
        kind = "" if row.holds else "failure"
        test = add(f"{row.case}[{row.mode}]", outcome.seconds, kind, outcome.detail, report.evidence(outcome))
        properties = ElementTree.Element("properties")
        for name, value in {**row.exercised.facts(), "stock": row.stock.verdict}.items():
            ElementTree.SubElement(properties, "property", name=PROPERTY_NAMES.get(name, name), value=_clean(value))
        test.insert(0, properties)
    if changed is not None:
        add("installed files", 0, "failure" if changed else "", "files differ from their wheels", "\n".join(changed))
    for error in errors:
        add(error.partition(":")[0], 0, "error", error)
    for counter, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
        suite.set(counter, str(len(list(suite.iter(tag)))))
    return suite


def _clean(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]", "", text)  # XML has no way to write these
