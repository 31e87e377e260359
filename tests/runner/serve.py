"""A pytest that runs the tests that it is sent, and answers for each as soon as it ends.

It runs on this host or in a lab, and speaks one JSON value to a line. It first says "ready". A
request is the id of a test and that of the next, or null, which tells pytest what fixtures to
keep. An answer is {"problem": text or null, "passed": cases, "skipped": {name: reason}}.
"""

import json
import os
import sys
from typing import Any

import pytest


class _Server:
    def __init__(self) -> None:
        # pytest is about to take the standard streams over.
        self._requests = open(os.dup(0))
        self._answers = open(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._items: dict[str, pytest.Item] = {}
        self._reports: list[pytest.TestReport] = []

    def _say(self, value: object) -> None:
        print(json.dumps(value), file=self._answers, flush=True)

    def _find(self, session: pytest.Session, test: str) -> pytest.Item:
        """Importing a file is slow under emulation, so each waits until it is needed."""
        if test not in self._items:
            session.perform_collect([str(session.config.rootpath / test.partition("::")[0])])
            self._items |= {item.nodeid: item for item in session.items}
        return self._items[test]

    def pytest_collection(self) -> bool:
        return True

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            pytest.exit(report.longreprtext)

    def pytest_report_teststatus(self) -> tuple[str, str, str]:
        return "", "", ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def _answer(self) -> dict[str, Any]:
        failed = [report for report in self._reports if report.failed]
        if failed:
            sections = [f"--- {title}\n{text}" for title, text in failed[-1].sections]
            return {"problem": "\n".join([*(report.longreprtext for report in failed), *sections]),
                    "passed": 0, "skipped": {}}
        return {"problem": None, "passed": 1, "skipped": {},
                **dict(self._reports[-1].user_properties)}

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        self._say("ready")
        for line in self._requests:
            item, following = (test and self._find(session, test) for test in json.loads(line))
            self._reports.clear()
            session.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            self._say(self._answer())
            if not following:
                break
        return True


if __name__ == "__main__":
    pytest.main(["-qq", "--no-header", "--no-summary", "--disable-warnings",
                 "-o", "console_output_style=classic", *sys.argv[1:]], plugins=[_Server()])
