"""The schema at /openapi.json describes the routes exactly, and comes with no other pages."""

import pytest

from gpudeck import JobRequest
from tests.support.broker import ThreadBroker


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with ThreadBroker(tmp_path_factory.mktemp("broker")) as broker:
        yield broker


@pytest.fixture(scope="module")
def schema(broker):
    return broker.http.get("/openapi.json").json()


def test_an_operation_names_its_roles_parameters_and_models(schema):
    operation = schema["paths"]["/jobs/{job_id}"]["get"]
    assert operation["operationId"] == "get_job"
    assert operation["description"] == "Roles: admin, user, viewer."
    assert operation["security"] == [{"token": []}]
    assert [each["name"] for each in operation["parameters"]] == ["job_id", "wait_s", "lines"]
    for status, model in (("200", "Job"), ("400", "Failure"), ("4XX", "Failure")):
        content = operation["responses"][status]["content"]["application/json"]
        assert content["schema"] == {"$ref": f"#/components/schemas/{model}"}


def test_a_model_keeps_its_types_and_limits(schema):
    expected = JobRequest.model_json_schema(ref_template="#/components/schemas/{model}")
    del expected["$defs"]
    assert schema["components"]["schemas"]["JobRequest"] == expected


def test_the_answer_to_a_submit_may_match_several_models(schema):
    response = schema["paths"]["/submit"]["post"]["responses"]["200"]
    assert list(response["content"]["application/json"]["schema"]) == ["anyOf"]


@pytest.mark.parametrize("path", ["/", "/schema", "/schema/swagger", "/schema/openapi.json"])
def test_litestar_serves_no_documentation_pages(broker, path):
    assert broker.http.get(path).status_code == 404
