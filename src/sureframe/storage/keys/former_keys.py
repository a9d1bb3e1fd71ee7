"""The keys under which earlier releases stored a URL. Several objects could share one.

These rules are part of those releases' stored formats, so they never change.
"""

from __future__ import annotations

import hashlib
import re

_LINK = re.compile(r"::(?=[a-zA-Z][\w+.-]*(?:://|::)|/)")
_USER = re.compile(r"(?<=://)(?:[^/?#]*|[^/?#:@\[]+:(?!\d+/)[^?#@\s]*)@")
_MAY_BE_SECRET = re.compile(
    r"(?i)([?&;#][^=&;?#/\s]*(?:sig|token|secret|credential|pass|pwd|auth|key|policy|expires|session|jwt|hmac"
    r"|hdnts|accessid|x-amz-|x-goog-)[^=&;\s]*=)([^&;#\s'\"]*)"
)
_USER_WAS_DROPPED = ("http", "https", "s3", "s3a")
_WITHOUT_USERS = frozenset(
    {"abfs", "abfss", "adl", "az", "wasb", "wasbs", "oci", "hf", "github", "git", "zip", "tar", "libarchive"}
    | {"memory", "file", "local", "dir"}
)
_CREDENTIAL = re.compile(
    r"(?i)x-(?:amz|goog|oss)-.*|(?:.*[-_])?(?:sig|signature|expires|hmac|pass|passcode|password|passwd|pwd|credentials?)"
    r"|policy|key-pair-id|keyname|\w*access(?:key)?id|api[-_]?key|client[-_]?secret|(?:access|security)[-_]?token|hdnts|hdnea|__token__"
)
_TICKET = re.compile(r"(?i)(?:.*[-_])?(?:token|secret|jwt|auth|authorization|auth_?key)")
_VIDEO_PATH = re.compile(
    r"(?i)[^?#]*\.(?:mp4|m4v|mov|mkv|webm|avi|ts|m2ts|mts|flv|mpe?g|wmv|ogv|3gp|gif|zip|tar)[?#;]"
)
_AZURE_FIELD = re.compile(r"([?&](?:s[veptris]|srt|spr|sip|sdd|ses|sk[a-z]+|s[au]oid|scid)=)[^&#]*")


def former_keys(url: str) -> tuple[str, str]:
    """The URL's keys in releases 0.2.0 and 0.1.0. They may hold a secret, so look them up but never store them."""
    second = "::".join(map(_link_in_second_release, _LINK.split(url)))
    first = _MAY_BE_SECRET.sub(r"\1***", _USER.sub("", url))
    return second, first


def _link_in_second_release(link: str) -> str:
    protocol = link.partition("://")[0].lower()

    def user(found: re.Match[str]) -> str:
        if protocol in _USER_WAS_DROPPED:
            return ""
        return _hashed(found[0][:-1].partition(":")[0], link) + "@"

    def value(found: re.Match[str]) -> str:
        name = found[1][1:-1]
        if _CREDENTIAL.fullmatch(name) or (_TICKET.fullmatch(name) and _VIDEO_PATH.match(link)):
            return found[1] + "***"
        return found[1] + _hashed(found[2], link)

    if protocol not in _WITHOUT_USERS:
        link = _USER.sub(user, link)
    if re.search(r"[?&]sig=", link) and re.search(r"[?&]sv=", link):
        link = _AZURE_FIELD.sub(r"\1***", link)
    return _MAY_BE_SECRET.sub(value, link)


def _hashed(text: str, link: str) -> str:
    salted = _USER.sub("", link).partition("?")[0] + text
    return "***" + hashlib.sha256(salted.encode(errors="surrogatepass")).hexdigest()[:16]
