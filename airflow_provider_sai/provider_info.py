"""The provider's metadata, which Airflow reads without importing the other modules."""

from typing import Any


def _build_field(label: str, json_type: str, description: str) -> dict[str, Any]:
    return {"label": label, "description": description, "schema": {"type": [json_type, "null"]}}


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-provider-sai",
        "name": "Sai",
        "description": "Run tasks on Sai, Simular's computer-use agent.",
        "hooks": [{"integration-name": "Sai", "python-modules": ["airflow_provider_sai.hooks.sai"]}],
        "operators": [{"integration-name": "Sai", "python-modules": ["airflow_provider_sai.operators.sai"]}],
        "sensors": [{"integration-name": "Sai", "python-modules": ["airflow_provider_sai.sensors.sai"]}],
        "triggers": [{"integration-name": "Sai", "python-modules": ["airflow_provider_sai.triggers.sai"]}],
        "task-decorators": [{"name": "sai", "class-name": "airflow_provider_sai.decorators.sai.sai_task"}],
        "cli": ["airflow_provider_sai.cli.get_cli_commands"],
        "extra-links": ["airflow_provider_sai.plugins.plugin.SaiTurnLink"],
        "connection-types": [
            {
                "connection-type": "sai",
                "hook-name": "Sai",
                "hook-class-name": "airflow_provider_sai.hooks.sai.SaiHook",
                "ui-field-behaviour": {
                    "hidden-fields": ["login", "schema"],
                    "relabeling": {"password": "API key", "host": "Base URL"},
                    "placeholders": {"password": "sapi_...", "host": "https://api.simular.ai", "port": "443"},
                },
                "conn-fields": {
                    "machine_id": _build_field(
                        "Computer",
                        "string",
                        "The default for tasks without a machine_id. Separate several ids with commas. "
                        "Leave it empty if the account has one computer.",
                    ),
                    "events_per_hour": _build_field(
                        "Event reads per hour",
                        "integer",
                        "How many of the account's 1,200 hourly event reads one triggerer may use (400).",
                    ),
                    "request_timeout": _build_field(
                        "Request timeout", "number", "Seconds to wait for the response to a request (30)."
                    ),
                    "proxy": _build_field("Proxy URL", "string", "Overrides the HTTPS_PROXY variable."),
                    "ca_bundle": _build_field(
                        "CA bundle", "string", "Path of a PEM file with the certificate authorities to trust."
                    ),
                    "allow_http": _build_field(
                        "Allow plain HTTP",
                        "boolean",
                        "Send the API key unencrypted to an http:// host other than localhost.",
                    ),
                },
            }
        ],
    }
