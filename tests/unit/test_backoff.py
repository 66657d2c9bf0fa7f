"""The pauses between tries, and how a rate is read."""

import types
from urllib.error import URLError

import pytest

from parallel_magics.errors import WorkerDied
from parallel_magics.jobs import backoff
from parallel_magics.options import Options


def refusal(status, **headers):
    error = Exception()
    error.response = types.SimpleNamespace(status_code=status, headers=headers)
    return error


@pytest.mark.parametrize("error", [ValueError(), refusal(404), WorkerDied(), URLError("no such scheme")])
def test_a_first_retry_is_at_once(error):
    assert backoff.delay(error, 0) == 0


@pytest.mark.parametrize("error", [refusal(429), refusal(503), ConnectionResetError(), URLError(TimeoutError())])
def test_after_passing_trouble_pauses_grow_vary_and_level_off(error):
    delays = [backoff.delay(error, attempt) for attempt in (0, 1, 2, 3, 999)]
    assert 0.37 < delays[0] < delays[1] < delays[2] < delays[3] < delays[4] < 38
    assert len({backoff.delay(error, 0) for _ in range(5)}) > 1


@pytest.mark.parametrize(
    ("value", "seconds"),
    [("3", 3), (" 0.5", 0.5), ("-1", 0), ("soon", None), ("nan", None), ("Tue, 01 Jan 2030 00:01:00 GMT", 60)],
)
def test_retry_after_is_seconds_or_a_date_by_the_servers_clock(value, seconds):
    headers = {"RETRY-after": value, "Date": "Tue, 01 Jan 2030 00:00:00 GMT"}
    assert backoff.retry_after(refusal(429, **headers)) == seconds
    assert backoff.retry_after(refusal(404, **headers)) is None


@pytest.mark.parametrize("text", ["2/s", " 120 / MIN ", "7200/h", "2.0/sec", "120 per minute"])
def test_a_rate_is_read_as_people_write_it(text):
    assert Options.parse({"rate": text}).rate == 2


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after-ms": "1500", "Retry-After": "2"}, 1.5),
        ({"retry-after-ms": "soon", "Retry-After": "2"}, 2),
        ({"RateLimit": '"api";r=0;t=55'}, 55),
        ({"RateLimit": '"hour";r=9;t=3000, "minute"; r=0; t=7'}, 7),
        ({"RateLimit": '"api";r=10;t=55'}, None),
    ],
)
def test_other_headers_that_ask_for_a_pause(headers, seconds):
    assert backoff.retry_after(refusal(429, **headers)) == seconds


@pytest.mark.parametrize(
    ("code", "status", "is_transient"),
    [
        ("ThrottlingException", 400, True),
        ("SlowDown", 503, True),
        ("InternalError", 500, True),
        ("NoSuchKey", 404, False),
    ],
)
def test_a_response_in_the_form_that_botocore_gives_it(code, status, is_transient):
    error, facts = Exception(), {"HTTPStatusCode": status, "HTTPHeaders": {"retry-after": "4"}}
    error.response = {"Error": {"Code": code}, "ResponseMetadata": facts}
    assert (backoff.is_transient(error), backoff.retry_after(error)) == (is_transient, 4 if is_transient else None)


def test_requests_has_used_up_its_own_tries():
    assert backoff.is_transient(pytest.importorskip("requests").exceptions.RetryError())
