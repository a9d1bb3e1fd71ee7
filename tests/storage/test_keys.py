"""Distinct objects never share a key, no secret gets out, and what was stored under an old key is still found."""

import json
import os
import traceback
from pathlib import Path
from urllib.parse import quote

import fsspec
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import sureframe
from sureframe.storage.keys.redaction import redact, scrub
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import key_of, resolve

import kinds
from servers import Server
from truth import GOOD, shown, write

H264 = (GOOD / "h264.mp4").read_bytes()
HEVC = (GOOD / "hevc.mp4").read_bytes()
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 150))
SIGNATURES = [
    "X-Amz-Algorithm=A{0}&X-Amz-Credential={0}&X-Amz-Date={0}&X-Amz-Expires={0}&X-Amz-SignedHeaders=host"
    "&X-Amz-Security-Token={0}&X-Amz-Signature={0}",
    "AWSAccessKeyId={0}&Signature={0}&Expires={0}",
    "Policy={0}&Signature={0}&Key-Pair-Id={0}",
    "Expires={0}&Signature={0}&Key-Pair-Id={0}",
    "X-Goog-Algorithm={0}&X-Goog-Credential={0}&X-Goog-Date={0}&X-Goog-Expires={0}&X-Goog-Signature={0}",
    "GoogleAccessId={0}&Expires={0}&Signature={0}",
    "sv={0}&se={0}&st={0}&sr=b&sp={0}&skoid={0}&sig={0}",
    "hdnts=exp={0}~acl=/*~hmac={0}",
]
NAMING = [
    "https://host/a.mp4?token={}",
    "https://host/a.mp4?policy={}",
    "https://host/get?q7Zk29xWm4q7Zk29{}",
    "https://host/a.mp4?Signature={}",
    "https://host/a.mp4?Expires={}&Signature=1",
    "https://host/a.mp4?sv=1&sp={}",
    "https://host/a.mp4?x-amz-meta-clip={}",
    "https://host/get?author={0}&design={0}",
    "https://host/env=1&policy=ppo/{}.mp4",
    "https://host/env=1&key={}/a.mp4",
    "https://host/a;token=1/{}.mp4",
    "https://{}:password@host/home.mp4",
    "https://proxy/?url=https://b:c&id={}@host/a.mp4",
    "s3://bucket/env=1&policy=ppo/{}.mp4",
    "s3://arn:aws:s3:eu-west-1:1:accesspoint/clips/{}@2x.mp4",
    "abfs://train{}@account.dfs.core.windows.net/a.mp4",
    "sftp://user{}:password@host/a.mp4",
    "github://owner:repo{}@main/a.mp4",
    "zip://a{}@2x.mp4::https://alice:password@host/v.zip",
    "tar://a&sig={}.mp4::/data/v.tar",
    "tar://a.mp4::/data/run&token={}/v.tar",
    *(
        f"https://host/get?{name}={{}}&{one.format(1)}"
        for one in SIGNATURES
        for name in ("token", "versionId")
    ),
]
SECRET = "Hunter2"
HIDING = [
    "https://alice:{}@host/a.mp4",
    "https://{}@host/a.mp4",
    "https://host/a.mp4?v=1&token={}",
    "https://host/a.mp4?v=1;api_key={}",
    "https://host/a.mp4?v=1&amp;Signature={}",
    "https://host/a.mp4#access_token={}",
    "https://host/a.mp4;jsessionid={}",
    "https://host/cdn_token={}/a.mp4",
    "https://host/api/clip?code={}",
    "https://host/a.mp4?s={}q7Zk29xWm4",
    "https://host/a.mp4?st={}-7Zk_29xW-m4&e=1",
    "https://host/a.mp4?verify=1484063787-{}%2Fq7Zk%2B29xW%2Fm4",
    "https://host/a.mp4?{}q7Zk29xWm4",
    "https://proxy/https://alice:{}@host/a.mp4",
    "https://proxy/?url=https://alice:{}@host/a.mp4",
    "s3://KEY:{}@bucket/a@b.mp4",
    "ftp://alice:{}@host:21/a.mp4",
    "az://clips/a.mp4?sv=1&sr=b&sig={}",
    *(f"https://host/a.mp4?{one}" for one in SIGNATURES),
]
WRAPPERS = [
    "{}",
    "simplecache::{}",
    "tar://a.mp4::{}",
    "zip://in/a.mp4::filecache::{}",
    "parquet://video/3::{}",
]
words = st.text("abAB01-_.%~*", min_size=1, max_size=6)


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.mark.parametrize("url", NAMING)
@settings(max_examples=EXAMPLES // 25)
@given(st.sets(words, min_size=2, max_size=8), st.sampled_from(WRAPPERS))
def test_distinct_objects_have_distinct_keys(url, names, wrapper):
    urls = {wrapper.format(url.format(name)) for name in names}
    assert len(set(map(redact, urls))) == len(urls)
    assert len({key_of(url.format(name)) for name in names}) == len(names)


PIECES = [*"/?&=#;:@%*", "::", "://", "***", "%3D", "%26", "a", "1", "é", "\udcff", " ", "\0", "[", "]"]
PIECES += [
    "token",
    "policy",
    "sig",
    "sv",
    "key",
    "Expires",
    "Signature",
    "https://",
    "tar://",
    "simplecache::",
]
tails = st.lists(st.sampled_from(PIECES), max_size=14).map("".join)


@settings(max_examples=EXAMPLES)
@given(
    st.sampled_from(["https://host/", "s3://bucket/", "memory://", "zip://a.mp4::https://host/"]),
    tails,
    tails,
)
def test_any_change_to_an_unsigned_url_changes_its_key(start, before, after):
    urls = [f"{start}{before}{middle}{after}" for middle in ("", "a", "b", "&", "/")]
    urls += [redact(url) for url in urls]  # A URL may even look like another's key.
    assume("::https://" not in before + after)  # It could bring a password.
    assert len(set(map(redact, urls))) == len(set(urls))


@settings(max_examples=EXAMPLES)
@given(
    st.sampled_from(["", "/", "https://", "s3://", "file://", "tar://", "parquet://v/1::", "x://"]),
    tails | st.text(),
)
def test_any_text_gives_a_key_or_a_named_error(start, rest):
    try:
        source = resolve(start + rest, RetryPolicy())
    except (ValueError, sureframe.SureframeError):
        return
    assert source.key == key_of(start + rest)
    assert source.key not in source.former_keys
    assert isinstance(scrub(rest, start + rest), str)


@pytest.mark.parametrize("piece", ["a", "=", "&key", "://a:", "::", "%25", ";a=", "?", "@"])
def test_huge_urls_have_distinct_keys(piece):
    for length in (16_000, 1_000_000):
        keys = {key_of(f"https://host/{piece * (length // len(piece))}@?key={end}") for end in "12"}
        assert len(keys) == 2


@pytest.mark.parametrize("query", ["q7Zk29xWm4q7Zk29", "c=550e8400-e29b-41d4-a716-446655440000"])
def test_a_url_that_was_its_own_key_is_still_looked_up_so(query):
    url = f"https://host/a.mp4?{query}"
    assert resolve(url, RetryPolicy()).former_keys == (url,)


@pytest.mark.parametrize("signature", SIGNATURES)
@pytest.mark.parametrize("wrapper", WRAPPERS[:3])
def test_signed_urls_of_one_object_share_a_key(signature, wrapper):
    urls = [wrapper.format(f"https://alice:{one}@host/7?v=2&{signature.format(one)}") for one in ("a", "b")]
    assert key_of(urls[0]) == key_of(urls[1])


@pytest.mark.parametrize(
    "url",
    [
        "s3://bucket/env=1&policy=ppo/session=3/a.mp4",
        "https://host/env=1&policy=ppo/get?id=1AbCdEfGh2IjKlMn3Op&t=1700000000000000",
    ],
)
def test_a_url_with_no_secret_is_its_own_key(url):
    assert key_of(url) == url


@pytest.mark.parametrize("url", HIDING)
@settings(max_examples=EXAMPLES // 25)
@given(st.text("aZ9+=%-_~'\" :!$,é", max_size=4), st.sampled_from(WRAPPERS))
def test_no_key_or_message_holds_a_secret(url, odd, wrapper):
    plain = url.format(f"x{odd}{SECRET}")
    whole = wrapper.format(plain)
    nested = f"https://proxy/get?url={quote(quote(plain, safe=''), safe='')}"
    said = [key_of(whole), key_of(sureframe.Named(b"", plain)), repr(sureframe.Named(b"", plain))]
    said += [key_of(nested), scrub(f"can't open {plain!r}", whole)]
    if plain.startswith("https"):
        said += [key_of(Path(plain)), key_of(f" {plain}"), key_of(f"/root/{plain}")]
    assert SECRET not in str(said)


@pytest.mark.parametrize("odd", ["/", "#", "?", "@", "::/", "&", ";"])
def test_a_password_that_was_not_quoted_is_hidden_whole(odd):
    assert SECRET not in key_of(f"https://alice:{SECRET}{odd}{SECRET}@host/a.mp4")


class Leaky(fsspec.AbstractFileSystem):
    def info(self, path, **_):
        raise ValueError(
            f"{path} was refused with {self.storage_options}, at https://cdn/a?sig={SECRET}moved"
        )


def test_no_secret_reaches_an_error_a_log_or_a_file(server, tmp_path, events):
    fsspec.register_implementation("leaky", Leaky, clobber=True)
    server.add("bad.mp4", b"<html>")
    server.add("good.mp4", H264)
    server.fault = lambda *_: {
        "/moved.mp4": (302, {"Location": f"nowhere://cdn/a.mp4?sig={SECRET}moved"}),
        "/loop.mp4": (302, {"Location": f"/loop.mp4?sig={SECRET}moved"}),
        "/busy.mp4": 503,
    }.get(server.targets[-1].partition("?")[0])
    base = f"http://alice:{SECRET}@127.0.0.1:{server.server_port}"
    query = f"?token={SECRET}&{SIGNATURES[0].format(SECRET)}"
    urls = [f"{base}/{name}.mp4{query}" for name in ("good", "bad", "absent", "moved", "loop", "busy")]
    urls += [f"tar://a.mp4::{urls[1]}", f"parquet://video/0::/absent/{SECRET[:3]}", Path(urls[0])]
    urls += [
        f"http://alice:{SECRET}@127.0.0.1:port/a.mp4",
        f"leaky://a.mp4{query}",
        f"unknown://a:{SECRET}@b/c",
    ]
    options = {"leaky": {"headers": {"Authorization": f"Bearer {SECRET}option"}}, "http": {}}
    folders = {
        "quarantine": tmp_path / "q",
        "index_cache": tmp_path / "index",
        "frame_cache": tmp_path / "frames",
    }
    with sureframe.Decoder(crop=8, isolate=False, retries=1, storage_options=options, **folders) as decoder:
        batch = decoder.sample_batch(urls, 1)
    assert batch.ok.tolist() == [True] + [False] * (len(urls) - 1)
    said = [repr(error) + "".join(traceback.format_exception(error)) for error in batch.errors if error]
    said += [events(name) for name in ("quarantined", "unreachable", "storage_retry", "sample_failed")]
    said += [(path, path.read_bytes()) for path in tmp_path.rglob("*") if path.is_file()]
    assert "bad.mp4" in str(said)
    assert SECRET not in str(said)
    assert "alice" not in str(said)


@pytest.mark.parametrize("name", ["a.mp4?token={}", "a.mp4?policy={}", "env=1&policy=ppo/{}.mp4"])
def test_urls_that_differ_in_a_parameter_are_prepared_as_different_videos(server, tmp_path, name):
    rows = [f"{server.add(name.format(label), data)},{label}" for label, data in (("a", H264), ("b", HEVC))]
    manifest = write(tmp_path / "a.csv", "\n".join(["path,label", *rows]).encode())
    sureframe.prepare(manifest, tmp_path / "out", isolate=False)
    with sureframe.VideoDataset(
        tmp_path / "out" / "manifest.csv", [0], size=(72, 128), isolate=False
    ) as dataset:
        found = [shown(dataset[row]["frames"])[0][1] for row in range(2)]
    assert found == [kinds.clip_id("h264.mp4"), kinds.clip_id("hevc.mp4")]


def test_a_new_signature_finds_the_cached_index(server, tmp_path):
    for number in "12":
        url = f"{server.add('a.mp4', H264)}?{SIGNATURES[0].format(number)}"
        sureframe.probe(url, index_cache=tmp_path, isolate=False)
    assert len(list(tmp_path.rglob("*.index"))) == 1


def stored_under(folder, url, key, **fields):
    """A ledger with the verdict on ``url``, as a release that gave it that key would have stored it."""
    with sureframe.Decoder(quarantine=folder, crop=8, isolate=False) as decoder:
        decoder.sample_batch([url], 1)
    (file,) = folder.glob("ledger-*.jsonl")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"source": key} | fields) + "\n")
    return sureframe.Quarantine(folder)


@pytest.mark.parametrize(
    ("name", "old"),
    [
        ("a.mp4?key={}", "a.mp4?key=***"),
        ("a.mp4?token={}", "a.mp4?token=***"),
        ("env=1&policy=ppo/{}.mp4", "env=1&policy=***"),
    ],
)
def test_a_verdict_under_an_old_key_is_found_but_binds_no_other_object(server, tmp_path, events, name, old):
    server.tag = lambda data: "the same"
    bad = server.add(name.format("bad"), bytes(len(H264)))
    good = server.add(name.format("good"), H264)
    absent = good.replace("good", "absent")
    ledger = stored_under(tmp_path, bad, server.add(old, None))
    assert [url in ledger for url in (bad, good, absent)] == [True, False, False]
    with sureframe.Decoder(quarantine=tmp_path, crop=8, isolate=False) as decoder:
        errors = decoder.sample_batch([good, absent, bad], 1).errors
    assert [error and error.reason for error in errors] == [None, "missing", "not_video"]
    assert len(events("skipped")) == 1
    assert ledger.release(bad)
    assert bad not in ledger


def test_an_old_verdict_of_damage_does_not_bind_an_object_with_the_same_ends_and_date(server, tmp_path):
    def serve(*_):
        data = bytes(50_000) + server.targets[-1][-1].encode() + bytes(50_000)
        return 200, {"Content-Length": len(data), "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}, [data]

    server.fault = serve
    url = server.add("a.mp4?token=", None)
    assert url + "2" not in stored_under(tmp_path, url + "1", url + "***", reason="damaged")
