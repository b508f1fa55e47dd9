import pytest

from gpudeck_broker.core.preflight.answer import answer


@pytest.mark.parametrize(
    ("asks", "needs"),
    [
        ({"gpus": 2}, "2 GPUs"),
        ({"gpus": 4, "exclusive": False}, "4 GPUs"),
        ({"gpus": 4, "exclusive": False, "vram_gb": 9}, "1.5 GPUs"),
    ],
)
def test_the_preflight_says_that_a_job_above_the_cap_can_never_start(deck, asks, needs):
    deck.host(cards=[24] * 4)
    deck.cluster.scheduler.configure(deck.cluster.policy, {"vision": 1})
    draft = deck.draft(project="vision", **asks)
    said = f"The job can never start: it needs {needs}, and project vision has a cap of 1."
    assert draft.lasting_warnings()[0].startswith(said)
    seen = answer(deck.cluster, draft, deck.forecast())
    assert (seen.would_route_to, seen.eta_start_p50_s) == ([], None)
