"""Parsing and validation of the connection's fields."""

import pytest

from airflow_provider_sai import SaiConfigError
from airflow_provider_sai.client.settings import ConnectionSettings


def parse_settings(host="sai.example", api_key="sapi_key", **arguments):
    return ConnectionSettings.parse(host=host, api_key=api_key, **arguments)


@pytest.mark.parametrize(
    ("host", "arguments", "expected_url"),
    [
        (None, {}, "https://api.simular.ai"),
        (" ", {"port": 443}, "https://api.simular.ai"),
        ("sai.example", {}, "https://sai.example"),
        (" HTTPS://Sai.Example/ \n", {}, "https://sai.example"),
        ("sai.example", {"port": 8443}, "https://sai.example:8443"),
        ("sai.example:9000", {"port": 443}, "https://sai.example:9000"),
        ("https://sai.example/v1/agents/", {}, "https://sai.example"),
        ("https://sai.example/v1", {}, "https://sai.example"),
        ("https://gate.example/sai/v1/agents/message?x=1", {}, "https://gate.example/sai"),
        ("127.0.0.1", {"scheme": "http", "port": 8000}, "http://127.0.0.1:8000"),
        ("http://localhost:8000", {}, "http://localhost:8000"),
        ("http://[::1]:8000", {}, "http://[::1]:8000"),
        ("http://sai.example", {"extras": {"allow_http": "true"}}, "http://sai.example"),
    ],
)
def test_host_is_normalized_to_base_url(host, arguments, expected_url):
    assert str(parse_settings(host, **arguments).base_url) == expected_url


@pytest.mark.parametrize(
    "raw_api_key", [" sapi_key\n", "Bearer sapi_key", '"sapi_key"', "Authorization: Bearer sapi_key"]
)
def test_api_key_is_stripped_of_whitespace_quotes_and_header_prefix(raw_api_key):
    assert parse_settings(api_key=raw_api_key).api_key == "sapi_key"


def test_empty_extras_use_defaults():
    extras = parse_settings(
        extras={"events_per_hour": None, "request_timeout": "", "proxy": "", "other": 1}
    ).extras
    assert (extras.events_per_hour, extras.request_timeout, extras.proxy) == (400, 30, None)


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"host": "http://sai.example"}, "allow_http"),
        ({"host": "http://127.0.0.1.sai.example"}, "allow_http"),
        ({"host": "http://sai.example", "extras": {"allow_http": "false"}}, "allow_http"),
        ({"host": "ftp://sai.example"}, "host.*https://api.simular.ai"),
        ({"host": "https://user:canary@sai.example"}, "host.*https://api.simular.ai"),
        ({"host": "sai.example:port"}, "host.*URL"),
        ({"api_key": None}, "API key.*password"),
        ({"api_key": "sapi_canary\nmore"}, "API key.*character"),
        ({"extras": {"events_per_hour": 5000}}, "events_per_hour"),
        ({"extras": {"request_timeout": "soon"}}, "request_timeout"),
    ],
)
def test_invalid_setting_is_reported_without_secrets(settings, expected_message):
    with pytest.raises(SaiConfigError, match=expected_message) as exc_info:
        parse_settings(**settings)
    assert "canary" not in str(exc_info.value)


def test_settings_repr_contains_no_secret():
    assert "canary" not in repr(
        parse_settings(api_key="canary", extras={"proxy": "http://user:canary@proxy.example"})
    )


def test_http_conn_type_uses_https_for_remote_host():
    assert (
        ConnectionSettings.parse(host="sai.example", api_key="sapi_1", conn_type="http").base_url
        == "https://sai.example"
    )
