"""Takes credentials out of the addresses in a text."""

import re

# In a mixture string, an address ends before `,weight` or `;`, unless more of a query follows.
_ADDRESS_END = r"(?=,\s*[\d.eE+-]+\s*(?:;|$)|;(?![\w%*-]+[=&])|\s|$)"
# AWS's secret keys hold slashes, and people paste them as they are. Neither a port nor an ARN starts a password.
_PASSWORD_WITH_SLASH = r"(?!arn:)(?:(?<=s3://)[^/\s:;,@]+:|[^/\s:;,@\[]+:(?!\d+(?:[/;,?]|$)))[^@\s;]*"
_WITH_USER = re.compile(rf"\b((?!hf:)[a-z][a-z0-9]+://)([^/?\s]*|{_PASSWORD_WITH_SLASH})@([^/\s;,?]*)", re.IGNORECASE)
_WITH_QUERY = re.compile(rf"\b(https?://[^?\s;]*)\?(\S*?){_ADDRESS_END}", re.IGNORECASE)

ALIKE = (
    "Two addresses of {} differ only in their query or login, which maxdata keeps out of a file's name.\n"
    "Give both the same, or download the files."
)


def without_secrets(text: str, found: dict[str, str] | None = None) -> str:
    """The text without the user, password and query of any address in it. These are added to `found`."""
    secrets = {} if found is None else found

    def take(address: str, secret: str, key: str) -> str:
        secrets[key] = secret
        return address

    text = _WITH_USER.sub(lambda match: take(match[1] + match[3], match[2], match[1] + match[3]), text)
    return _WITH_QUERY.sub(lambda match: take(match[1], match[2], f"{match[1]}?"), text)
