"""Raw HTTP requests to a server under test."""

import json
from contextlib import closing
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rollout.client import RequestRejectedError


def send_request(url, method, path, body=None, **headers):
    with closing(HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection:
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, data, {"Content-Type": "application/json"} | headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        return response


def read_metric(url, name):
    families = text_string_to_metric_families(send_request(url, "GET", "/metrics").text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == f"rollout_{name}")


def expect_rejection(status, match):
    return pytest.raises(RequestRejectedError, match=match, check=lambda error: error.status == status)
