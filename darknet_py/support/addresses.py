"""Streams' addresses, which often hold a password."""

import re


def is_address(text: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+]+://", text) is not None


def is_camera(source: str | int) -> bool:
    return isinstance(source, int) or re.fullmatch(r"/dev/video\d+", source) is not None


def without_secrets(text: str) -> str:
    """For messages and results. Cameras take a password before the host, in the query or in the path."""
    text = re.sub(r"://.*@", "://***@", text)
    text = re.sub(r"(://[^?]*\?).+", r"\1***", text)
    return re.sub(r"(?i)(://.*?(?:pass\w*|pwd|pw|token|key)=).*", r"\1***", text)
