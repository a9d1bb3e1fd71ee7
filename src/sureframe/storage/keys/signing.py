"""The schemes by which storage services sign a URL. Their parameters grant access, and never name the object."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class _Scheme:
    required: frozenset[str]
    optional: frozenset[str]


def _scheme(required: str, optional: str = "") -> _Scheme:
    return _Scheme(frozenset(required.split()), frozenset(optional.split()))


_AZURE_OPTIONS = (
    "sp st se spr sip si sdd ses skoid sktid skt ske sks skv saoid suoid scid skdutid sduoid sr ss srt"
)
_SCHEMES = (
    # S3, and the services that copy it: version 4, then version 2.
    _scheme(
        "X-Amz-Credential X-Amz-Date X-Amz-Signature",
        "X-Amz-Algorithm X-Amz-Expires X-Amz-SignedHeaders X-Amz-Security-Token X-Amz-Content-Sha256"
        " X-Amz-Region-Set X-Amz-S3session-Token",
    ),
    _scheme("AWSAccessKeyId Expires Signature", "x-amz-security-token"),
    # CloudFront, with a custom policy and with a canned one.
    _scheme("Key-Pair-Id Policy Signature", "Expires Hash-Algorithm"),
    _scheme("Key-Pair-Id Expires Signature", "Hash-Algorithm"),
    # Google Cloud Storage, versions 4 and 2, and Cloud CDN.
    _scheme(
        "X-Goog-Credential X-Goog-Date X-Goog-Signature",
        "X-Goog-Algorithm X-Goog-Expires X-Goog-SignedHeaders",
    ),
    _scheme("GoogleAccessId Expires Signature"),
    _scheme("KeyName Expires Signature", "URLPrefix"),
    # Azure's shared access signatures, for a service and for an account.
    _scheme("sv sr sig", _AZURE_OPTIONS),
    _scheme("sv ss srt sig", _AZURE_OPTIONS),
    # Alibaba's OSS, versions 4 and 1.
    _scheme(
        "x-oss-credential x-oss-date x-oss-signature",
        "x-oss-signature-version x-oss-expires x-oss-additional-headers x-oss-security-token",
    ),
    _scheme("OSSAccessKeyId Expires Signature", "security-token"),
    # Tencent's COS.
    _scheme(
        "q-ak q-sign-time q-key-time q-signature",
        "q-sign-algorithm q-header-list q-url-param-list x-cos-security-token",
    ),
    # OpenStack Swift.
    _scheme("temp_url_expires temp_url_sig", "temp_url_prefix temp_url_ip_range"),
)
_AKAMAI_NAMES = ("hdnts", "hdnea", "__token__")


def signing_parameters(parameters: Sequence[tuple[str, str]]) -> set[str]:
    """The names, among a query's names and values, that make up a whole signature. It is empty if there is none."""
    names = [name for name, _ in parameters]
    present = set(names)
    for scheme in _SCHEMES:
        if scheme.required <= present:
            own = present & (scheme.required | scheme.optional)
            # A signature has each of its parameters once. A second one belongs to the URL that was signed.
            return {name for name in own if names.count(name) == 1}
    for name, value in parameters:
        # Akamai packs its whole scheme into one value.
        if name in _AKAMAI_NAMES and "exp=" in value and "~hmac=" in value and names.count(name) == 1:
            return {name}
    return set()
