"""Responses are decoded within fixed size limits, and numbers keep their decimal value."""

import gzip
import tracemalloc

import httpx
import pytest

from airflow_provider_sai import SaiHook, SaiUnreadableError
from airflow_provider_sai.client.responses import MAX_RESPONSE_BYTES, decode_json
from airflow_provider_sai.schema import build_output_schema


@pytest.mark.parametrize(
    ("padding_bytes", "is_within_limit"),
    [(1000, True), pytest.param(20 * MAX_RESPONSE_BYTES, False, marks=pytest.mark.long)],
)
def test_compressed_response_is_decompressed_only_up_to_size_limit(
    sai, mocker, padding_bytes, is_within_limit
):
    compressed = gzip.compress(b'{"userId": "u"' + b" " * padding_bytes + b"}", 1)
    response = httpx.Response(200, headers={"content-encoding": "gzip"}, stream=httpx.ByteStream(compressed))
    mocker.patch.object(httpx.AsyncHTTPTransport, "handle_async_request", side_effect=[response])
    if is_within_limit:
        assert SaiHook().get_auth().user_id == "u"
        return
    tracemalloc.start()
    with pytest.raises(SaiUnreadableError, match="16 MB"):
        SaiHook().get_auth()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 5 * MAX_RESPONSE_BYTES


def test_decoded_number_is_validated_as_exact_decimal():
    schema = build_output_schema({"items": {"multipleOf": 0.03}})
    assert schema.find_errors(decode_json(b"[1234567890123456.78, 3e400, %s]" % (b"3" * 5000))) == []
    assert len(schema.find_errors(decode_json(b"[1234567890123456.8]"))) == 1
