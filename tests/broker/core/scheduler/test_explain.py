import pytest

from gpudeck.models.worker import CardProcess
from tests.support.scheduler_harness import location_of


@pytest.mark.parametrize(
    ("resources", "reason"),
    [
        ({"gpus": 2}, "needs 2 whole GPUs; none is free"),
        ({"vram_gb": 20}, "needs 20G on one GPU; at most 13.5G is free"),
        ({"cpus": 7}, "needs 7 CPUs; 6 free"),
        ({"ram_gb": 30}, "needs 30G of RAM; 22G is free"),
        ({"gpus": 3}, "no worker can ever run it: needs 3 GPUs; a has 2"),
        ({"vram_gb": 40}, "no worker can ever run it: needs 40G on one GPU; a has at most 24G"),
        ({"host_pin": "z"}, "no worker can ever run it: none is named z"),
    ],
)
def test_the_wait_reason_names_what_is_missing(harness, resources, reason):
    harness.add_host(cards=[24, 24], cpus=8, ram_gb=32)
    harness.submit(gpus=1, ram_gb=10)
    harness.submit(vram_gb=10)
    assert harness.wait_reason(harness.submit(**resources)) == reason


def test_the_reason_follows_the_state(harness):
    harness.add_host(cards=[24] * 3)
    first, _, _ = harness.submit_many(3, gpus=1)
    wide = harness.submit(gpus=3)
    harness.finish(first)
    assert harness.wait_reason(wide) == "needs 3 whole GPUs; 1 is free"


def test_why_names_each_cards_holder(harness):
    harness.add_host(cards=[24, 24, 24, 8, {"lost": "no answer"}])
    whole = harness.submit(gpus=1, vram_gb=24, owner="ben")
    share = harness.submit(vram_gb=10, owner="cy")
    harness.report_processes("a", 2, CardProcess(pid=77, vram_gb=15))
    cards = harness.verdict(harness.submit(vram_gb=16)).cards
    assert [card.text for card in cards] == [
        f"0G free, 16G short; job {whole.id} (ben) holds all of it",
        f"13.5G free, 2.5G short; job {share.id} (cy) holds 10G",
        "8.5G free, 7.5G short; process (pid 77, unknown owner) holds 15G",
        "too small: 8G",
        "lost: no answer",
    ]


def test_each_host_gets_its_verdict_with_all_its_reasons(harness):
    harness.add_host("a", [24])
    harness.add_host("b", [24])
    harness.add_host("c", [8], cpus=1)
    harness.submit(gpus=1, host_pin="a")
    verdicts = harness.scheduler.host_verdicts(
        harness.make_job(vram_gb=16, cpus=2), harness.now, cards=False
    )
    assert [(v.verdict, [reason.code for reason in v.reasons]) for v in verdicts] == [
        ("wait", ["vram"]),
        ("now", []),
        ("never", ["vram", "cpus"]),
    ]
    assert verdicts[1].summary == "runs now on GPU 0"


def test_a_preview_agrees_with_the_real_pass_and_leaves_no_trace(harness):
    harness.add_host("a", [24, 24, 48])
    harness.add_host("b", [24] * 4)
    sizes = [{"vram_gb": 7}, {"gpus": 2}, {"gpus": 4}, {"vram_gb": 30}, {"gpus": 1}, {}]
    for at, resources in enumerate(sizes * 3):
        job = harness.make_job(priority=at % 4, **resources)
        previewed = next(iter(harness.scheduler.preview_placements(job, harness.now)), None)
        harness.scheduler.enqueue([job])
        harness.plan()
        assert location_of(job) == (previewed and (previewed.host, previewed.claim.gpu_indices))


def test_a_preview_behind_another_start_does_not_estimate_every_running_job(harness):
    harness.add_host(cards=[24, 24], cpus=64)
    for number in range(30):
        harness.submit(cmd=f"running{number}")
    harness.scheduler.enqueue([harness.make_job(gpus=1, priority=1)])
    runtimes = harness.scheduler._state.runtimes
    harness.add_history(60, cmd="other")
    harness.now += 3600
    before = runtimes.prediction_count
    (placement,) = harness.scheduler.preview_placements(harness.make_job(gpus=1), harness.now)
    assert placement.claim.gpu_indices == [1]
    assert runtimes.prediction_count - before < 10


def test_a_wait_reason_follows_a_closed_host_from_one_state_to_another(harness):
    harness.add_host()
    harness.change_worker("a", drain_reason="repair")
    job = harness.submit()
    assert harness.wait_reason(job) == "a is draining"
    harness.change_worker("a", state="offline")
    assert harness.wait_reason(job) == "a is offline"
