"""The small form in which the broker keeps an accepted request."""

from gpudeck.models.request import JobRequest
from gpudeck_broker.core.compaction import compact
from tests.support.records import full_job, spec


def test_a_compact_request_reads_like_the_one_that_it_was_made_from():
    compacted = full_job().spec
    original = compacted.request
    compact(compacted)
    request = compacted.request
    assert all(getattr(request, name) == value for name, value in original)
    assert request == original and original == request
    assert request.model_dump() == original.model_dump()
    assert request.model_dump_json(include={"cpus"}) == original.model_dump_json(include={"cpus"})
    edited = request.model_copy(update={"cpus": 3})
    assert type(edited) is JobRequest and edited == original.model_copy(update={"cpus": 3})


def test_specs_share_the_values_that_they_have_in_common():
    fields = {"rlimits": {"NOFILE": 1024}, "literal_env": ["F"]}
    first, second = (spec(n, cwd="/".join(["", "work"]), **fields) for n in (1, 2))
    compact(first), compact(second)
    for name in ("cwd", "rlimits", "literal_env", "requires", "depends_on"):
        assert getattr(first.request, name) is getattr(second.request, name)
