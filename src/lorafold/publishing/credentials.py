"""Finds access tokens and passwords in a text, by their look and whatever their key is called."""

import re

_CREDENTIAL = re.compile(
    r"""\b(hf|gh[pousr])_[A-Za-z\d]{30,}\b                # a token of the Hub, or of GitHub
    | ://[^\s/:@"']+:[^\s/@"']+@                          # https://user:password@host
    | [?&][\w-]{0,20}(token|api_?key|signature)=[^\s&"']  # a signed or private address
    """,
    re.VERBOSE | re.IGNORECASE,
)


def has_credential(value: object) -> bool:
    """Tells whether a value is a text with a token in it, or an address that grants access."""
    return isinstance(value, str) and bool(_CREDENTIAL.search(value))
