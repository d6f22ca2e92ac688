"""Renders the model of a report with the templates."""

import base64
import hashlib
import time
from importlib import resources
from typing import Literal

import jinja2
from markupsafe import Markup

from corral import render
from corral.report import escaping, limits
from corral.report.model import ReportModel, get_tone
lazy from corral.report.highlighting import highlight_file

ReportFormat = Literal["html", "markdown"]

# The Markdown template marks where its output may be cut. No escaped text holds this character.
_CUT_POINT = "\0"
_CUT_NOTE = (
    "\n\n**The rest is cut**, to fit a job summary. `corral report` with `--format html` has it.\n"
)


def render_report(report: ReportModel, format: ReportFormat) -> str:
    return _render_html(report) if format == "html" else _render_markdown(report)


def _render_html(report: ReportModel) -> str:
    environment = _create_environment(is_html=True)
    environment.filters["highlight"] = lambda file: highlight_file(file)
    style = resources.files(__package__).joinpath("templates/report.css").read_text("utf-8")
    style_hash = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    template = environment.get_template("report.html.jinja")
    return template.render(report=report, style=Markup(style), style_hash=style_hash)


def _render_markdown(report: ReportModel) -> str:
    environment = _create_environment(is_html=False)
    environment.filters |= {
        "code": escaping.format_code_span,
        "cell": escaping.format_table_cell,
        "block": escaping.format_code_block,
    }
    text = environment.get_template("report.md.jinja").render(report=report, cut_point=_CUT_POINT)
    content = text.encode()
    if len(content) > limits.MAX_MARKDOWN_BYTES:
        end = content.rindex(_CUT_POINT.encode(), 0, limits.MAX_MARKDOWN_BYTES - len(_CUT_NOTE))
        text = content[:end].decode() + _CUT_NOTE
    return text.replace(_CUT_POINT, "").rstrip("\n") + "\n"


def _create_environment(*, is_html: bool) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("corral.report"),
        autoescape=is_html,
        finalize=_escape_plain_text if is_html else None,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals["limits"] = limits
    environment.filters |= {
        "tone": get_tone,
        "dollars": render.format_dollars,
        "duration": render.format_duration,
        "seconds": render.format_seconds,
        "excerpt": render.truncate_text,
        "local_time": lambda at, pattern: time.strftime(pattern, time.localtime(at)),
        "count_of": lambda count, noun: f"{count:,} {noun}{'s' * (count != 1)}",
    }
    return environment


def _escape_plain_text(value: object) -> object:
    return escaping.escape_invisible(value) if type(value) is str else value
