"""Lists every key for --help and for the docs: python -m maxdata.config.reference > docs/keys.md"""

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from maxdata.config.layers import SHIPPED
from maxdata.config.schema import KEYS, SECTION_OF, SECTIONS
from maxdata.config.values import read_yaml


def _sections() -> Iterator[tuple[str, list[tuple[str, str, str]]]]:
    """Each section's title with its (key, default, meaning) rows."""
    defaults = {key: str(value) for key, value, _ in read_yaml(SHIPPED / "base.yml")}
    for key, field in KEYS.items():
        if key not in defaults:
            defaults[key] = "" if field.default is None else json.dumps(field.default).replace('"', "").replace(" ", "")
    for name, section in SECTIONS.items():
        keys = [key for key in section.model_fields if SECTION_OF.get(key) == name]
        yield str(section.__doc__), [(key, defaults[key], _meaning(key)) for key in keys]


def _meaning(key: str) -> str:
    description, choices = str(KEYS[key].description), [f"`{choice}`" for choice in _choices(KEYS[key].annotation)]
    is_told = all(choice in description for choice in choices)
    return description if is_told else f"{description} Values: {', '.join(choices)}."


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [choice for choice in get_args(annotation) if choice]
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def as_text() -> str:
    return "\n\n".join(
        "\n".join([f"{title} keys:", *(f"  {f'{key}={default}':<40} {meaning}" for key, default, meaning in rows)])
        for title, rows in _sections()
    )


def as_markdown() -> str:
    lines = ["# Keys", "", "Defaults are those of `base.yml`. `make docs` writes this page from the schema."]
    for title, rows in _sections():
        lines += ["", f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        lines += [f"| `{key}` | {default and f'`{default}`'} | {meaning} |" for key, default, meaning in rows]
    return "\n".join(lines)


if __name__ == "__main__":
    print(as_markdown())
