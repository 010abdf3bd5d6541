"""The OpenAI-compatible back end, over real HTTP."""

import base64
import io
import json
import logging
import re
from operator import attrgetter

import coe_experiments as coe
import numpy as np
import pytest
from coe_experiments import write_explanations
from PIL import Image

from tests.loopback import KEY, completion, data_of, failure, good_reply, images_of, kind_of


@pytest.fixture
def atlas(run, photos, server):
    def build(**options):
        return run.atlas(photos, backend=coe.Endpoint("m", server.url, **{"retries": 0} | options))

    return build


@pytest.fixture
def explain(run, photos, server):
    run.atlas(photos)
    backend = coe.Endpoint("m", server.url, retries=0)
    return lambda **options: run.explain(photos / "red" / "000.png", backend=backend, **options)


def decoded(image):
    return Image.open(io.BytesIO(base64.b64decode(image["url"].split(",")[1])))


def objects(schema):
    if isinstance(schema, dict):
        if schema.get("type") == "object":
            yield schema
        for value in schema.values():
            yield from objects(value)


def test_a_whole_explanation_and_a_free_repeat(explain, server):
    chain = explain(judge=True).chain
    assert {node.atom for node in chain.nodes} == {"cattle"}
    assert (chain.narrator, chain.objections, chain.notes) == ("m", [], [])
    assert len(chain.caption.split()) == 40 and chain.verdict.total == 3
    kinds = [kind_of(body) for body in server.requests]
    assert kinds == ["Description"] * len(chain.nodes) + [
        "Caption",
        "Choices",
        "Narrative",
        "Grades",
    ]
    for body in server.requests:
        schema = body["response_format"]["json_schema"]
        assert schema["strict"] and schema["schema"]["type"] == "object"
        for part in objects(schema["schema"]):
            assert part["additionalProperties"] is False
            assert set(part["required"]) == set(part["properties"])
    assert explain(judge=True).chain.to_json() == chain.to_json()
    assert len(server.requests) == len(kinds)


def test_patches_are_sent_strongest_first(atlas, server):
    opened = atlas()
    opened.channel("layer1", 2)
    for image, patch in zip(
        images_of(server.requests[0]), opened.patches("layer1", 2), strict=True
    ):
        assert image["detail"] == "low"
        assert np.abs(np.float32(decoded(image)) - patch.masked()).mean() < 8


def test_contact_sheet(atlas, server):
    server.fault = lambda body, _: len(images_of(body)) > 1 and failure(400, "one image at most")
    with pytest.raises(coe.BackendError, match="contact_sheet"):
        atlas(concurrency=1).describe()
    assert len(atlas(contact_sheet=True).describe()) == 14


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (completion(None, refusal="no"), "refused"),
        (completion('{"shared": [', "length"), "cut off"),
        (completion("not JSON"), "malformed"),
        (completion('{"shared": [], "patches": []}'), "malformed"),
        (completion("x" * 300_000), "over 200,000"),
        ((200, {"choices": []}), "not a chat completion"),
        ((200, b"<html>"), "malformed"),
        (failure(429), "429"),
        (failure(500), "500"),
    ],
)
def test_one_fault_costs_one_channel_and_a_rerun_pays_for_that_one(atlas, server, fault, cause):
    server.fault = lambda _, position: position == 2 and fault
    first = atlas()
    assert len(first.describe()) == 13
    assert len(first.failures) == 1 and cause in first.failures[0]
    sent = len(server.requests)
    assert len(atlas().describe()) == 14 and len(server.requests) == sent + 1


def test_passing_faults_are_retried(atlas, server):
    server.fault = lambda _, position: position < 2 and failure([429, 503][position])
    assert atlas(retries=2).channel("layer1", 2).meanings[0].atom == "cat"


def test_a_bad_key_stops_at_once_and_stays_secret(atlas, server, monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-wrong-key")
    with pytest.raises(coe.BackendError, match="rejected the key") as stopped:
        atlas(retries=3).describe()
    assert len(server.requests) == 1
    assert "sk-wrong" not in str(stopped.value) + caplog.text


def test_an_echoed_key_reaches_no_file_or_log(explain, run, server, caplog):
    caplog.set_level(logging.DEBUG)
    replies = {"Caption": completion(json.dumps({"caption": KEY})), "Choices": failure(500, KEY)}
    server.fault = lambda body, _: replies.get(kind_of(body))
    write_explanations([explain()], run.workdir)
    assert "[key]" in caplog.text and KEY not in caplog.text
    assert not any(KEY.encode() in p.read_bytes() for p in run.workdir.rglob("*") if p.is_file())


@pytest.mark.parametrize(
    ("needed", "context"), [(9000, 4096), (9000, 6000), (4096, 8192), (3100, 4096)]
)
def test_a_reply_is_kept_only_if_the_whole_request_was_read(atlas, server, needed, context):
    def counting(body, _):
        status, reply = completion(json.dumps(good_reply(body)))
        tokens = needed + 200 * body["messages"][0]["content"].startswith("Padding")
        reply["usage"]["prompt_tokens"] = min(tokens, context)
        return status, reply

    server.fault = counting
    if needed > context:
        with pytest.raises(coe.BackendError, match=rf"only {context:,} tokens.*OLLAMA_CONTEXT"):
            atlas(concurrency=1).describe()
        server.fault = lambda *_: None
        server.requests.clear()
    assert len(atlas(concurrency=1).describe()) == 14
    # No reply to a cut request was kept, and a count that only looks round is doubted once.
    assert len(server.requests) == 14 + (needed == 4096)


def test_an_exhausted_quota_stops_the_run(atlas, server):
    server.fault = lambda _, position: position >= 3 and failure(429, code="insufficient_quota")
    with pytest.raises(coe.BackendError, match="quota"):
        atlas(concurrency=1).describe()
    assert len(server.requests) == 4


@pytest.mark.parametrize("cap", [{"max_calls": 3}, {"max_tokens": 1000}])
def test_a_cap_stops_before_the_first_call(atlas, server, cap):
    with pytest.raises(coe.BackendError, match=r"needs about \d+ calls and [\d,]+ tokens"):
        atlas(**cap).describe()
    assert not server.requests


def test_tokens_really_used_count_against_the_cap(atlas, server):
    status, costly = completion("{}")
    server.fault = lambda *_: (status, {**costly, "usage": {"total_tokens": 60_000}})
    with pytest.raises(coe.BackendError, match="cap has been reached"):
        atlas(max_tokens=100_000, concurrency=1).describe()
    assert len(server.requests) == 2


def test_concurrency_is_bounded(atlas, server):
    server.delay = 0.2
    atlas(concurrency=3).describe()
    assert 1 < server.most_active <= 3


@pytest.mark.parametrize(
    ("field", "complaint", "instead"),
    [
        ("temperature", "Unsupported: temperature", "max_tokens"),
        ("response_format", "json_schema is not supported", "max_tokens"),
        (
            "max_tokens",
            "'max_tokens' is not supported. Use 'max_completion_tokens' instead.",
            "max_completion_tokens",
        ),
        ("max_tokens", "This model's maximum context length is 2048 tokens.", "temperature"),
    ],
)
def test_what_a_server_objects_to_is_sent_once(atlas, server, field, complaint, instead):
    server.fault = lambda body, _: field in body and failure(400, complaint)
    assert len(atlas().describe()) == 14
    assert sum(field in body for body in server.requests) == 1
    assert instead in server.requests[-1]


@pytest.mark.parametrize("thought", [None, "<think>Perhaps {", '<think>Hm.</think>{"shared": ['])
def test_the_reply_limit_grows_only_for_a_model_that_thinks(atlas, server, thought):
    server.fault = lambda body, _: body["max_tokens"] < 4000 and completion(thought, "length")
    assert len(atlas().describe()) == 14
    assert [body["max_tokens"] < 4000 for body in server.requests].count(True) == 1


@pytest.mark.parametrize(
    "wrapping",
    [
        "```json\nREPLY\n```",
        '<think>Say {"shared": [], "patches": []}?</think>REPLY',
        "Hm {.</think>\n```\nREPLY```",
        "Here is {your} answer: REPLY I hope {that} helps.",
    ],
)
def test_json_is_found_in_whatever_wraps_it(atlas, server, wrapping):
    def wrapped(body, _):
        reply = good_reply(body) | {"remark": "unasked"}
        return completion(wrapping.replace("REPLY", json.dumps(reply)))

    server.fault = wrapped
    assert atlas().channel("layer1", 2).meanings[0].atom == "cat"
    assert "JSON" in server.requests[0]["messages"][0]["content"]


def test_a_patch_with_two_or_four_atoms_does_not_cost_the_reply(atlas, server):
    def uneven(body, _):
        reply = good_reply(body)
        reply["patches"][0]["atoms"], reply["patches"][1]["atoms"] = ["a", "b"], list("wxyz")
        return completion(json.dumps(reply))

    server.fault = uneven
    assert atlas().channel("layer1", 2).patch_atoms[:2] == [list("aba"), list("wxy")]
    assert '"maxItems": 3' in json.dumps(server.requests[0]["response_format"])


@pytest.mark.parametrize(
    ("fault", "cause", "requests"),
    [
        (completion("I see a cat."), "holds no JSON: I see a cat", 6),
        (failure(500, "out of memory"), "HTTP 500: out of memory", 6),
        ((200, {"error": "Unexpected endpoint or method"}), "Unexpected endpoint", 6),
        ((400, [{"error": {"message": "Image too small"}}]), "HTTP 400: Image too small", 6),
        ((400, [{"error": {"message": "API key not valid."}}]), "rejected the key", 1),
        (failure(402, "Insufficient credits"), "Insufficient credits", 1),
        (failure(403, "Country not supported"), "forbids.*Country not supported", 1),
    ],
)
def test_a_run_of_failures_stops_with_the_servers_words(atlas, server, fault, cause, requests):
    server.fault = lambda *_: fault
    with pytest.raises(coe.BackendError, match=cause):
        atlas(concurrency=1).describe()
    assert len(server.requests) == requests


@pytest.mark.parametrize("ending", ["", "/", "/chat/completions"])
def test_an_azure_address_keeps_its_query(run, photos, server, ending):
    backend = coe.Endpoint("m", f"{server.url}{ending}?api-version=2024-10-21")
    run.atlas(photos, backend=backend).channel("layer1", 2)
    assert server.last_path == "/v1/chat/completions?api-version=2024-10-21"
    assert server.last_headers["api-key"] == KEY


@pytest.mark.parametrize("answer", ["catt", "the cattle"])
def test_the_filter_takes_exact_atoms_only_and_says_when_it_falls_back(explain, server, answer):
    def choose(body, _):
        if kind_of(body) == "Choices":
            choices = [
                {"number": node["number"], "atom": answer} for node in data_of(body)["nodes"]
            ]
            return completion(json.dumps({"choices": choices}))

    server.fault = choose
    chain = explain().chain
    assert {node.atom for node in chain.nodes} == {"cat"}
    assert len(chain.notes) == len(chain.nodes) and "not among its atoms" in chain.notes[0]


@pytest.mark.parametrize("relents", [True, False])
def test_an_invented_narrative_is_retried_then_flagged(explain, server, run, relents):
    def invent(body, _):
        if kind_of(body) == "Narrative" and not (relents and data_of(body)["objections"]):
            return completion(json.dumps({"narrative": "Channel 999 sees <b>unicorns</b>."}))

    server.fault = invent
    explanation = explain()
    assert "Channel 999" in data_of(server.requests[-1])["objections"][0]
    assert bool(explanation.chain.objections) != relents
    page = write_explanations([explanation], run.workdir).read_text()
    assert ("does not back" in page) != relents and "<b>unicorns" not in page


def test_failing_steps_still_give_an_explanation(explain, server):
    server.fault = lambda body, _: kind_of(body) != "Description" and failure(500)
    chain = explain(judge=True).chain
    assert chain.narrator == "template" and chain.verdict is None and len(chain.notes) == 3


def test_images_leave_only_when_the_endpoint_is_asked_for(atlas, run, photos, server, monkeypatch):
    atlas()
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    assert run.explain(photos / "red" / "000.png", judge=True).chain.narrator == "template"
    assert not server.requests


@pytest.mark.parametrize("query", ["", "?api-version=1"])
def test_another_server_gets_only_a_key_that_is_named(run, photos, server, monkeypatch, query):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")
    monkeypatch.setenv("OPENAI_ORG_ID", "org-private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: private\nAuthorization: private")
    atlas = run.atlas(photos, backend=coe.Endpoint("m", server.url + query))
    with pytest.raises(coe.BackendError, match=r"none was sent.*--llm_api_key_env"):
        atlas.describe()
    assert KEY not in str(server.last_headers) and "private" not in str(server.last_headers)
    named = coe.Endpoint("m", server.url + query, api_key_env="OPENAI_API_KEY")
    assert run.atlas(backend=named).channel("layer2", 0).meanings


@pytest.mark.parametrize(
    ("url", "entitled"),
    [
        (None, True),
        ("https://api.openai.com/v1", True),
        ("http://127.0.0.1:1/a/chat/completions", True),
        ("http://127.0.0.1:1/b", False),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://api.openai.com@other.example/v1", False),
    ],
)
def test_who_is_entitled_to_the_default_key(monkeypatch, url, entitled):
    """Nothing is sent."""
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/a/")
    assert coe.Endpoint("m", url).key_variable == ("OPENAI_API_KEY" if entitled else None)


def test_the_papers_narrator_gets_the_channels_and_their_relevance(explain, server):
    chain = explain(preset="paper").chain
    request = server.requests[-1]
    assert data_of(request)["chain"] == [
        {"layer": layer, "channel": channel, "name": "cattle", "relevance": round(weight, 2)}
        for layer, channel, weight in map(attrgetter("layer", "channel", "weight"), chain.nodes)
    ]
    assert request["messages"][0]["content"].count("Example of a") == 2 and not chain.objections


def test_a_folder_of_prompts_replaces_those_that_it_has(run, photos, server, tmp_path):
    folder = tmp_path / "prompts"
    folder.mkdir()
    with pytest.raises(ValueError, match="holds none"):
        coe.Endpoint("m", prompts=folder)
    (folder / "describe.txt").write_text("Look at {N} images.\r\n", "utf-8-sig")
    (folder / "narrate.txt").write_text("Tell {it}.")
    run.atlas(photos, layers=["layer2"])
    run.explain(photos / "red" / "000.png", backend=coe.Endpoint("m", prompts=folder))
    first = {kind_of(body): body["messages"][0]["content"] for body in server.requests}
    assert re.match(r"Look at \d+ images\.\nReply", first["Description"])
    assert first["Narrative"].startswith("Tell {it}.") and first["Caption"].startswith("Say what")
    (folder / "narator.txt").write_text("A typo.")
    with pytest.raises(ValueError, match=r"holds narator\.txt"):
        coe.Endpoint("m", prompts=folder)


def test_paid_descriptions_outlive_a_local_atlas(atlas, run, server):
    paid = [channel.patch_atoms for channel in atlas().describe()]
    calls = len(server.requests)
    run.atlas().describe()
    kept = json.loads((run.workdir / "earlier" / "atlas.json").read_text())
    assert [channel["patch_atoms"] for channel in kept["channels"]] == paid
    assert [channel.patch_atoms for channel in atlas().describe()] == paid
    assert len(server.requests) == calls
