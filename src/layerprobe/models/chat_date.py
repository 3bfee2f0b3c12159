"""Showing a chat template a fixed date in place of the clock."""

import json
import re
from datetime import date
from functools import lru_cache
from typing import Any

_CLOCK = "strftime_now"
_QUOTED_FORMAT = re.compile(r"""(?=(['"])([^'"\\\n]*%[^'"\\\n]*)\1)""")
_UNKNOWN_FORMAT = "it builds a date format as it runs, so its date cannot be fixed"


def uses_date(tokenizer: Any) -> bool:
    """Whether any of the tokenizer's chat templates asks for today's date."""
    return _CLOCK in str(tokenizer.chat_template)


@lru_cache(maxsize=8)
def with_date(template: str, today: date) -> str:
    """The template, behind a macro that hides the clock.

    transformers lets only plain data into a template, so the macro cannot call a function of ours.
    It looks the answer up among the formats that the template quotes.
    """
    if _CLOCK not in template:
        return template
    quoted = {match[2] for match in _QUOTED_FORMAT.finditer(template)}
    answers = {text: answer for text in sorted(quoted) if (answer := _formatted(today, text)) is not None}
    return (
        f"{{% macro {_CLOCK}(format) %}}"
        f"{{% set answers = {json.dumps(answers, ensure_ascii=False)} %}}"
        f"{{{{ answers[format] if format in answers else raise_exception({_UNKNOWN_FORMAT!r}) }}}}"
        f"{{% endmacro %}}\n{template}"
    )


def _formatted(today: date, text: str) -> str | None:
    try:
        return today.strftime(text)
    except ValueError:  # some systems refuse a % that starts no directive
        return None
