import pytest

from gpudeck.models.worker import CardProcess
from tests.support.lab import where


@pytest.mark.parametrize(
    ("asks", "reason"),
    [
        ({"gpus": 2}, "needs 2 whole cards; none is free"),
        ({"vram_gb": 20}, "needs 20G on one card; the most free is 13.5G"),
        ({"cpus": 7}, "needs 7 CPUs; 6 free"),
        ({"ram_gb": 30}, "needs 30G of RAM; 22G is free"),
        ({"gpus": 3}, "no worker can ever run it: needs 3 cards; a has 2"),
        ({"vram_gb": 40}, "no worker can ever run it: needs 40G on one card; a has at most 24G"),
        ({"host_pin": "z"}, "no worker can ever run it: none is named z"),
    ],
)
def test_the_wait_reason_names_what_is_missing(lab, asks, reason):
    lab.host(cards=[24, 24], cpus=8, ram_gb=32)
    lab.submit(gpus=1, ram_gb=10)
    lab.submit(vram_gb=10)
    assert lab.why(lab.submit(**asks)) == reason


def test_the_reason_follows_the_state(lab):
    lab.host(cards=[24] * 3)
    first, _, _ = lab.submit_many(3, gpus=1)
    wide = lab.submit(gpus=3)
    lab.finish(first)
    assert lab.why(wide) == "needs 3 whole cards; 1 is free"


def test_why_names_each_cards_holder(lab):
    lab.host(cards=[24, 24, 24, 8, {"lost": "no answer"}])
    whole = lab.submit(gpus=1, vram_gb=24, owner="ben")
    share = lab.submit(vram_gb=10, owner="cy")
    lab.read("a", 2, CardProcess(pid=77, vram_gb=15))
    cards = lab.verdict(lab.submit(vram_gb=16)).cards
    assert [card.text for card in cards] == [
        f"0G free, 16G short; job {whole.id} (ben) holds all of it",
        f"13.5G free, 2.5G short; job {share.id} (cy) holds 10G",
        "8.5G free, 7.5G short; process (pid 77, unknown owner) holds 15G",
        "too small: 8G",
        "lost: no answer",
    ]


def test_each_host_gets_its_verdict_with_all_its_reasons(lab):
    lab.host("a", [24])
    lab.host("b", [24])
    lab.host("c", [8], cpus=1)
    lab.submit(gpus=1, host_pin="a")
    verdicts = lab.scheduler.verdicts(lab.job(vram_gb=16, cpus=2), lab.now, cards=False)
    assert [(v.verdict, [reason.code for reason in v.reasons]) for v in verdicts] == [
        ("wait", ["vram"]),
        ("now", []),
        ("never", ["vram", "cpus"]),
    ]
    assert verdicts[1].summary == "runs now on card 0"


def test_a_rehearsal_agrees_with_the_real_pass_and_leaves_no_trace(lab):
    lab.host("a", [24, 24, 48])
    lab.host("b", [24] * 4)
    sizes = [{"vram_gb": 7}, {"gpus": 2}, {"gpus": 4}, {"vram_gb": 30}, {"gpus": 1}, {}]
    for at, asks in enumerate(sizes * 3):
        job = lab.job(priority=at % 4, **asks)
        foreseen = lab.scheduler.try_out(job, lab.now)
        lab.scheduler.enqueue([job])
        lab.plan()
        assert where(job) == (foreseen and (foreseen.host, foreseen.claim.gpu_indices))
