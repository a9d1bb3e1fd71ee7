"""Makes a URL's key: a name that holds no credentials, yet tells the URL from those of other objects.

What can only be a credential or part of a signature is blanked, so that every signed URL of an object has one key.
What may be a secret but may also name the object is replaced by its hash.
"""

from __future__ import annotations

import hashlib
import re
from urllib.parse import unquote

HIDDEN = "***"
_LINK = re.compile(r"::(?=[a-zA-Z][\w+.-]*(?:://|::)|/)")
_USER = re.compile(r"(?<=://)(?:[^/?#]*|[^/?#:@\[]+:(?!\d+/)[^?#@\s]*)@")  # A password may hold a slash.
_SAME_FOR_ALL_USERS = ("http", "https", "s3", "s3a")
# In these, what comes before an @ is a container, a bucket, a repository or part of a file's name.
_WITHOUT_USERS = frozenset(
    {"abfs", "abfss", "adl", "az", "wasb", "wasbs", "oci", "hf", "github", "git", "zip", "tar", "libarchive"}
    | {"memory", "file", "local", "dir"}
)
_MAY_BE_SECRET = re.compile(
    r"(?i)([?&;#][^=&;?#/\s]*(?:sig|token|secret|credential|pass|pwd|auth|key|policy|expires|session|jwt|hmac"
    r"|hdnts|accessid|x-amz-|x-goog-)[^=&;\s]*=)([^&;#\s'\"]*)"
)
_CREDENTIAL = re.compile(
    r"(?i)x-(?:amz|goog|oss)-.*|(?:.*[-_])?(?:sig|signature|expires|hmac|pass|passcode|password|passwd|pwd|credentials?)"
    r"|policy|key-pair-id|keyname|\w*access(?:key)?id|api[-_]?key|client[-_]?secret|(?:access|security)[-_]?token|hdnts|hdnea|__token__"
)
_TICKET = re.compile(r"(?i)(?:.*[-_])?(?:token|secret|jwt|auth|authorization|auth_?key)")
"""These sign a URL whose path names a video. Elsewhere, as in /download?token=, they say which video is meant."""
_VIDEO_PATH = re.compile(
    r"(?i)[^?#]*\.(?:mp4|m4v|mov|mkv|webm|avi|ts|m2ts|mts|flv|mpe?g|wmv|ogv|3gp|gif|zip|tar)[?#;]"
)
_AZURE_SIGNATURE = re.compile(r"[?&]sig=")
_AZURE_FIELD = re.compile(r"([?&](?:s[veptris]|srt|spr|sip|sdd|ses|sk[a-z]+|s[au]oid|scid)=)[^&#]*")


def redact(url: str) -> str:
    """The key of a URL, or of a chain of them. Other text is returned as it is, unless it has a query."""
    return "::".join(map(_redact_link, _LINK.split(url)))


def former_key(url: str) -> str:
    """The key under which release 0.1.0 stored the URL. Several objects may share it."""
    return _MAY_BE_SECRET.sub(rf"\1{HIDDEN}", _USER.sub("", url))


def scrub(text: str, url: str = "") -> str:
    """Remove from a library's message all that may be a secret, and every secret that ``url`` holds."""
    users = [user for link in _LINK.split(url) if _has_users(link) for user in _USER.findall(link)]
    secrets = [part for user in users for part in user[:-1].split(":")]
    secrets += [value for _, value in _MAY_BE_SECRET.findall(url)]
    text = former_key(text)
    forms = {form for secret in secrets for form in (secret, unquote(secret)) if len(form) >= 4}
    for secret in sorted(forms, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def _redact_link(link: str) -> str:
    def user(found: re.Match[str]) -> str:
        # Users of an FTP or SSH server have folders of their own.
        is_shared = link.partition("://")[0].lower() in _SAME_FOR_ALL_USERS
        return "" if is_shared else f"{_hashed(found[0][:-1].partition(':')[0], link)}@"

    def value(found: re.Match[str]) -> str:
        name = found[1][1:-1]
        is_blank = _CREDENTIAL.fullmatch(name) or (_TICKET.fullmatch(name) and _VIDEO_PATH.match(link))
        return found[1] + (HIDDEN if is_blank else _hashed(found[2], link))

    if _has_users(link):
        link = _USER.sub(user, link)
    if _AZURE_SIGNATURE.search(link) and re.search(r"[?&]sv=", link):
        link = _AZURE_FIELD.sub(rf"\1{HIDDEN}", link)
    return _MAY_BE_SECRET.sub(value, link)


def _has_users(link: str) -> bool:
    return link.partition("://")[0].lower() not in _WITHOUT_USERS


def _hashed(text: str, link: str) -> str:
    """The host and the path are the salt, so that no table of hashes gives the text."""
    salted = _USER.sub("", link).partition("?")[0] + text
    return HIDDEN + hashlib.sha256(salted.encode(errors="surrogatepass")).hexdigest()[:16]
