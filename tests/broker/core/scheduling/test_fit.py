import pytest

from gpudeck.models.worker import HostReading
from tests.support.lab import running, where


def test_six_shares_run_three_to_a_card(lab):
    lab.host(cards=[24, 24])
    jobs = lab.submit_many(7, vram_gb=7)
    assert [where(job) for job in jobs] == [("a", [0])] * 3 + [("a", [1])] * 3 + [None]


def test_a_share_joins_the_fullest_card_that_takes_it(lab):
    lab.host("a", [24, 24])
    lab.host("b", [24])
    large, small = lab.submit(vram_gb=14), lab.submit(vram_gb=18)
    assert where(large) != where(small)
    assert where(lab.submit(vram_gb=5)) == where(small)
    assert where(lab.submit(vram_gb=9)) == where(large)


@pytest.mark.parametrize("asks", [{"gpus": 1}, {"vram_gb": 10}, {"requires": {"gpu": True}}])
def test_the_large_card_stays_free(lab, asks):
    lab.host("a", [80, 24])
    assert where(lab.submit(**asks)) == ("a", [1])


def test_a_whole_host_stays_free(lab):
    lab.host("a", [24] * 4)
    lab.host("b", [24] * 4)
    jobs = [lab.submit(gpus=gpus) for gpus in (1, 2, 1, 4)]
    assert [job.live.task.host for job in jobs] == ["a", "a", "a", "b"]


def test_a_job_without_a_gpu_keeps_off_gpu_hosts(lab):
    lab.host("a", [24])
    lab.host("b")
    assert where(lab.submit()) == ("b", [])


def test_whole_cards_and_shares_keep_apart(lab):
    lab.host(cards=[24, 24])
    share, whole = lab.submit(vram_gb=1), lab.submit(gpus=1)
    assert (where(share), where(whole)) == (("a", [0]), ("a", [1]))
    assert not lab.submit(vram_gb=23).live


def test_exclusive_overrides_either_default(lab):
    lab.host(cards=[24, 24, 24])
    assert where(lab.submit(vram_gb=1, exclusive=True)) == ("a", [0])
    pairs = lab.submit_many(3, gpus=2, vram_gb=10, exclusive=False)
    assert [where(job) for job in pairs] == [("a", [1, 2]), ("a", [1, 2]), None]


@pytest.mark.parametrize(
    ("reported", "asks", "fits"),
    [
        (23.99, {"vram_gb": 24}, True),
        (79.6, {"gpus": 1, "vram_gb": 80}, True),
        (22.5, {"gpus": 1, "vram_gb": 24}, True),
        (22.5, {"vram_gb": 24}, False),
        (24, {"gpus": 1, "vram_gb": 25}, False),
    ],
)
def test_a_card_is_as_large_as_it_is_sold(lab, reported, asks, fits):
    lab.host(cards=[reported])
    assert bool(lab.submit(**asks).live) is fits


@pytest.mark.parametrize(
    ("asks", "at_once"),
    [({}, 4), ({"cpus": 0.1}, 40), ({"cpus": 0}, 50), ({"cpus": 0, "ram_gb": 5}, 3)],
)
def test_cpus_and_ram_are_reserved(lab, asks, at_once):
    lab.host(cpus=4, ram_gb=16)
    assert len(running(lab.submit_many(50, **asks))) == at_once


@pytest.mark.parametrize(
    "asks",
    [
        {"host_pin": "b"},
        {"requires": {"needs": ["nvlink"]}},
        {"requires": {"arch": "ARM64"}},
        {"requires": {"os": "macOS"}},
        {"image": "ubuntu"},
    ],
)
def test_a_job_goes_only_to_a_host_of_its_kind(lab, asks):
    lab.host("a")
    job = lab.submit(**asks)
    assert lab.why(job).startswith("no worker can ever run it")
    lab.host("b", tags=["NVLink"], arch="aarch64", os="Darwin", runtimes=["podman"])
    lab.plan()
    assert job.live.task.host == "b"


@pytest.mark.parametrize(
    "closed",
    [{"state": "stale"}, {"drain_reason": "repair"}, {"drained_cards": frozenset({"a-0"})}],
)
def test_a_closed_host_or_card_is_not_now_and_not_never(lab, closed):
    lab.host(cards=[24])
    lab.change("a", **closed)
    job = lab.submit(gpus=1)
    assert (job.live, lab.verdict(job).verdict) == (None, "wait")
    lab.change("a", state="online", drain_reason=None, drained_cards=frozenset())
    lab.plan()
    assert job.live


def test_a_lost_card_is_passed_over(lab):
    lab.host(cards=[24, {"lost": "it fell off the bus"}, 24, 24])
    assert [where(job) for job in lab.submit_many(4, gpus=1)] == [
        *(("a", [index]) for index in (0, 2, 3)),
        None,
    ]
    assert lab.verdict(lab.job(gpus=4)).verdict == "wait"


def test_a_driver_fault_stops_only_gpu_jobs(lab):
    lab.host()
    lab.change("a", reading=HostReading(gpu_fault="driver and library differ"))
    assert lab.submit().live
    assert "driver and library differ" in lab.why(lab.submit(gpus=2))


def test_a_forgotten_host_takes_nothing(lab):
    lab.host()
    del lab.workers["a"]
    assert lab.scheduler.worker_changed("a")
    assert lab.why(lab.submit()) == "no worker has joined yet"
