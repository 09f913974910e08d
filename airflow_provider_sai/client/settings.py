"""Parse, normalize and validate the fields of an Airflow connection."""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import httpx
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from airflow_provider_sai.client.errors import SaiConfigError

DEFAULT_URL = "https://api.simular.ai"
API_PREFIX = "/v1/agents"


class ConnectionExtras(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, str_strip_whitespace=True)

    machine_id: str | list[str] = ""
    events_per_hour: Annotated[int, Field(ge=10, le=1200)] = 400
    request_timeout: Annotated[float, Field(gt=0, le=600)] = 30
    proxy: str | None = Field(default=None, repr=False)
    ca_bundle: str | None = None
    allow_http: bool = False


@dataclass(frozen=True)
class ConnectionSettings:
    base_url: httpx.URL
    api_key: str = field(repr=False)
    extras: ConnectionExtras

    @classmethod
    def parse(
        cls,
        *,
        host: str | None,
        api_key: str | None,
        port: int | None = None,
        scheme: str | None = None,
        conn_type: str | None = None,
        extras: Mapping[str, Any] | None = None,
    ) -> ConnectionSettings:
        parsed_extras = _parse_extras(extras or {})
        url = _parse_url(host, port, scheme)
        allows_http = parsed_extras.allow_http or is_loopback(url.host)
        # Airflow parses the scheme of http://:KEY@host as conn_type, which need not mean plain HTTP.
        if conn_type == "http" and not scheme and "://" not in (host or "") and allows_http:
            url = url.copy_with(scheme="http")
        if url.scheme == "http" and not allows_http:
            raise SaiConfigError(
                f"{url} would send the API key unencrypted. Use https, or set the extra allow_http."
            )
        return cls(url, _parse_api_key(api_key), parsed_extras)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _parse_extras(extras: Mapping[str, Any]) -> ConnectionExtras:
    try:
        # The connection form saves an empty field as "" or null.
        return ConnectionExtras.model_validate(
            {key: value for key, value in extras.items() if value not in ("", None)}
        )
    except ValidationError as error:
        first_error = error.errors()[0]
        raise SaiConfigError(f"The extra {first_error['loc'][0]} is invalid: {first_error['msg']}.") from None


def _parse_url(host: str | None, port: int | None, scheme: str | None) -> httpx.URL:
    text = (host or "").strip() or DEFAULT_URL
    if "://" not in text:
        text = f"{scheme if scheme in ('http', 'https') else 'https'}://{text}"
    try:
        url = httpx.URL(text)
        url = url.copy_with(port=url.port or port or None)
    except httpx.InvalidURL as error:
        raise SaiConfigError(f"The host is not a valid URL: {error}") from None
    if url.scheme not in ("http", "https") or not url.host or "%" in url.host or url.userinfo:
        raise SaiConfigError(f"The host must be an http or https URL such as {DEFAULT_URL}.")
    prefix = re.sub(r"/v1(/agents(/.*)?)?$", "", url.path.rstrip("/"))
    return url.copy_with(path=prefix, query=None, fragment=None)


def _parse_api_key(api_key: str | None) -> str:
    key = re.sub(r"^(authorization:\s*)?bearer\s+", "", (api_key or "").strip().strip("'\""), flags=re.I)
    if not key:
        raise SaiConfigError(
            "The API key is missing. Set the connection's password field, or use the URI sai://:KEY@"
        )
    if not re.fullmatch(r"[!-~]+", key):
        raise SaiConfigError("The API key contains whitespace or an invalid character. Enter it again.")
    return key
