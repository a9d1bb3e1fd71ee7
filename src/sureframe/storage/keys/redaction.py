"""Makes a URL's key: a name that holds no secret, yet tells the URL from those of all other objects.

Only a password and the parameters of a whole signature are left out. Anything else that may be a secret may also
name the object, so it is replaced by its hash.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

from sureframe.storage.keys.signing import signing_parameters

HIDDEN = "***"
LONGEST_URL = 16 * 1024
"""Characters. Servers take about half as many, and a longer URL has one hash for its key."""

_NEXT_LINK = re.compile(r"::(?=[a-zA-Z][\w+.-]*(?:://|::)|/)")
_PROTOCOL = re.compile(r"\s*([a-zA-Z][\w+.-]*):/")
_HTTP = ("http", "https")
_WITH_LOGINS = frozenset({*_HTTP, "ftp", "sftp", "ssh", "smb", "hdfs", "webhdfs", "s3", "s3a"})
_WITHOUT_USERS = frozenset(
    {"abfs", "abfss", "adl", "az", "wasb", "wasbs", "oci", "hf", "github", "git", "memory", "dir"}
)
"""In these, what comes before an @ is a container, a bucket, a repository or part of a file's name."""
_ONLY_NAMES = frozenset({"zip", "tar", "libarchive", "parquet", "file", "local"})
"""These name a member or a local file, in which no character has a meaning."""

# pathlib leaves one slash after the protocol. A password that was not quoted may hold any character, so a colon
# that no port follows starts one.
_USER = re.compile(
    r"(?P<start>://|(?<=http):/|(?<=https):/)"
    r"(?P<user>(?:[^/?#:\[]*:(?!\d+/|\d+[?#][^@]*=)[^@]*@(?:[^/?#]*@)?|[^/?#]*@))"
    r"(?P<host>[^/?#]*)"
)
_SECRET_WORDS = (
    "sig|token|secret|credential|pass|pwd|auth|key|session|jwt|hmac|hdnts|hdnea|ticket|cookie|bearer"
)
_SECRET_NAME = re.compile(
    rf"(?i){_SECRET_WORDS}|policy|expires|accessid|x-amz-|x-goog-|^(?:code|hash|md5|otp|sas)$"
)
_OBJECT_NAME = re.compile(r"(?i)id|v|file|filename|name|path|version_?id")
_LONG_RUN = re.compile(r"[a-zA-Z0-9]{16,}")
_WITHIN_TOKEN = re.compile(r"[-_+/]")
"""Base64 and UUIDs have these among their letters and digits."""
_PATH_PARAMETER = re.compile(r"([/;&#])([^/;&#=]*)=([^/;&#]*)")
_SECRET_IN_PATH = re.compile(rf"(?i){_SECRET_WORDS}")
_SECRET_FOLDER = re.compile(r"(?i)(?:token|secret|signature|password|hmac|jwt|hdnts)$")
"""Folders such as ``session=3`` are how tables are partitioned, so fewer names count."""
_ASSIGNED_NAME = re.compile(r"(?<![\w.-])([\w.-]+)=")
_URL_IN_TEXT = re.compile(r"(?<![\w+.-])[a-zA-Z][\w+.-]*://[^\s'\"<>]+")
_QUERY_IN_TEXT = re.compile(r"\?[^\s'\"<>]+")
_SHORTEST_SECRET = 4
"""Shorter text would also match ordinary words of a message."""
_DEEPEST_QUOTING = 4


def redact(url: str) -> str:
    """The key of a URL, or of a chain of them. A local path is returned as it is."""
    if not any(mark in url for mark in "=@?"):
        return url
    if len(url) > LONGEST_URL:
        return f"{_protocol(url)}://{_hashed(url, '')}"
    return "::".join(_redacted(link, []) for link in _links(url))


def scrub(text: str, url: str = "", options: Mapping[str, Any] | None = None) -> str:
    """A library's message without the secrets of ``url`` or of its storage options, or those of any URL in it."""
    secrets = list(_secrets_in_options(options or {}))
    if len(url) > LONGEST_URL:
        return "the URL is too long"
    for link in _links(url):
        _redacted(link, secrets)
    forms = set()
    for secret in secrets:
        encoded = secret.encode(errors="replace")
        forms |= {secret, unquote(secret), quote(encoded), quote(encoded, safe=""), repr(secret)[1:-1]}
    for form in sorted(forms, key=len, reverse=True):
        if len(form) >= _SHORTEST_SECRET:
            text = text.replace(form, "(hidden)")
    # A redirect may lead to a signed URL that the caller never saw.
    text = _URL_IN_TEXT.sub(_as_key, text)
    return _QUERY_IN_TEXT.sub(_as_key, text)


def _as_key(found: re.Match[str]) -> str:
    is_key_already = HIDDEN in found[0]
    if is_key_already:
        return found[0]
    return redact(found[0])


def _links(url: str) -> list[str]:
    """An HTTP URL ends its chain, so a ``::`` in its password or query starts no other link."""
    links = _NEXT_LINK.split(url)
    for place, link in enumerate(links):
        if _protocol(link) in _HTTP:
            return [*links[:place], "::".join(links[place:])]
    return links


def _protocol(link: str) -> str:
    found = _PROTOCOL.match(link)
    if not found:
        return ""
    return found[1].lower()


def _redacted(link: str, secrets: list[str]) -> str:
    """One link's part of a key. What is hidden is added to ``secrets``."""
    protocol = _protocol(link)
    if link.startswith("/") or protocol in _ONLY_NAMES:
        return link
    if protocol not in _WITHOUT_USERS:
        link = _without_user(link, protocol, secrets)
    path, mark, query = link.partition("?")
    if protocol in _HTTP:
        path = _redacted_path(path, secrets)
    return path + mark + _redacted_query(query, path, secrets)


def _without_user(link: str, protocol: str, secrets: list[str]) -> str:
    """Users may have folders of their own, so the user counts. The password only lets that user in."""

    def hide(found: re.Match[str]) -> str:
        login = found["user"].removesuffix("@")
        user, _, password = login.partition(":")
        secrets.extend([login, user, password])
        # With a delimiter in it, what looks like a password may be part of the object's name.
        is_own = found.start() == link.index(":")
        is_password = is_own and protocol in _WITH_LOGINS and not re.search("[/?#]", login)
        kept = user if is_password else login
        return f"{found['start']}{_hashed(kept, found['host'])}@{found['host']}"

    # The URL of a proxy may hold another.
    if "@" in link:
        return _USER.sub(hide, link)
    return link


def _redacted_path(path: str, secrets: list[str]) -> str:
    def hide(found: re.Match[str]) -> str:
        delimiter, name, value = found.groups()
        names = _SECRET_FOLDER if delimiter == "/" else _SECRET_IN_PATH
        if not (names.search(unquote(name)) or _holds_secret(value)):
            return found[0]
        secrets.append(value)
        return f"{delimiter}{name}={_hashed(value, name)}"

    return _PATH_PARAMETER.sub(hide, path)


def _redacted_query(query: str, path: str, secrets: list[str]) -> str:
    parts = [part.partition("=") for part in query.split("&")]
    signature = signing_parameters([(name, value) for name, _, value in parts])
    redacted = []
    for name, equals, value in parts:
        if not equals and _looks_like_token(name):
            secrets.append(name)
            redacted.append(_hashed(name, path))
            continue
        is_secret = _may_be_secret(unquote(name), value)
        if is_secret:
            secrets.append(value)
        if name in signature:
            value = HIDDEN
        elif is_secret and equals:
            value = _hashed(value, path)
        redacted.append(name + equals + value)
    return "&".join(redacted)


def _may_be_secret(name: str, value: str) -> bool:
    if _SECRET_NAME.search(name) or _holds_secret(value):
        return True
    if _OBJECT_NAME.fullmatch(name):
        return False
    return _looks_like_token(value)


def _looks_like_token(text: str) -> bool:
    """Any name, or none, may carry a token, which shows as a long run of letters and digits."""
    if text.startswith(HIDDEN):
        return True
    text = unquote(text)
    if "." not in text:  # With a dot, it is more likely a file's name.
        text = _WITHIN_TOKEN.sub("", text)
    return any(not (run.isalpha() or run.isdigit()) for run in _LONG_RUN.findall(text))


def _holds_secret(value: str) -> bool:
    """Whether a value is itself a URL or a query with a secret, however often it was quoted."""
    for _ in range(_DEEPEST_QUOTING):
        value = unquote(value)
    # A value that looks hidden is hashed too, so that no URL has another's key for its own.
    if value.startswith(HIDDEN) or ("@" in value and _USER.search(value)):
        return True
    if any(_SECRET_NAME.search(name) for name in _ASSIGNED_NAME.findall(value)):
        return True
    query = value.partition("?")[2]
    return any(map(_looks_like_token, re.split("[&=]", query)))


def _secrets_in_options(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets_in_options(value)
        elif isinstance(value, str) and _SECRET_NAME.search(str(name)):
            yield value
            yield value.strip()


def _hashed(text: str, salt: str) -> str:
    """The salt keeps a table of hashes from giving the text."""
    return HIDDEN + hashlib.sha256((salt + text).encode(errors="surrogatepass")).hexdigest()[:16]
