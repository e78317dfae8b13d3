"""The report as JUnit XML: `failure` for a mismatch, `error` for no verdict."""

from xml.etree import ElementTree as xml

from parity_cli.reports.model import Message, Report, Text
from parity_cli.reports.plain import blocks_text, message_text
from parity_cli.reports.safe_text import visible

_MAX_NAME_PART = 200


def render(report: Report) -> str:
    name = f"parity {report.command}"
    problems = [("error", Message(report.error))] if report.error is not None else []
    problems += [("failure", item) for item in (*report.findings, *(report.warnings if report.strict else ()))]
    counts = {
        "tests": str(len(problems) or 1),
        "failures": str(sum(tag == "failure" for tag, _ in problems)),
        "errors": str(sum(tag == "error" for tag, _ in problems)),
    }
    root = xml.Element("testsuites", counts)
    suite = xml.SubElement(root, "testsuite", counts, name=name)
    for number, (tag, problem) in enumerate(problems, 1):
        case = xml.SubElement(
            suite, "testcase", classname=name, name=_case_name(f"{number}. {problem.message}", report)
        )
        xml.SubElement(case, tag, message=visible(problem.message)).text = message_text(problem)
    if not problems:
        xml.SubElement(suite, "testcase", classname=name, name=_case_name(report.command, report))
    warnings = [Text(f"Warning: {warning.message}") for warning in report.warnings]
    xml.SubElement(suite, "system-out").text = blocks_text(
        [Text(report.title), *report.blocks, *report.details, *warnings, Text(report.summary)]
    )
    xml.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + xml.tostring(root, encoding="unicode") + "\n"


def _case_name(text: str, report: Report) -> str:
    """GitLab keeps only the first case of a name, over all of a job's files, so a name says what was checked."""
    return " - ".join(visible(part).partition("\n")[0][:_MAX_NAME_PART] for part in (text, report.title) if part)
