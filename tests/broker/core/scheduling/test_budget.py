from gpudeck.models.agent import Claim
from gpudeck.models.worker import CardProcess
from gpudeck_broker.core.scheduler import host_budget
from tests.support.lab import running, where


def parts(budget):
    return budget.used_gb, budget.reserved_gb, budget.outside_gb, budget.free_gb


def test_memory_counts_before_it_is_allocated_and_only_once_after(lab):
    lab.host(cards=[24])
    first, second = running(lab.submit_many(5, vram_gb=10))
    assert parts(lab.budget()) == (0, 20, 0, 3.5)
    assert not lab.read("a", 0, (first, 10), (second, 9))
    assert parts(lab.budget()) == (19, 1, 0, 3.5)
    lab.wait(30)
    assert len(lab.started) == 2


def test_a_job_that_takes_more_than_it_reserved_counts_with_that(lab):
    lab.host(cards=[24])
    lab.read("a", 0, (lab.submit(vram_gb=4), 20))
    assert parts(lab.budget()) == (20, 0, 0, 3.5)
    assert not lab.submit(vram_gb=4).live


def test_the_drivers_share_and_the_margin_are_left(lab):
    lab.host(cards=[{"total_gb": 24, "driver_gb": 1.5}])
    assert len(running(lab.submit_many(30, vram_gb=1))) == 22


def test_a_desktop_leaves_a_card_whole_and_a_colleagues_run_does_not(lab):
    lab.host(cards=[24, 24])
    lab.read("a", 0, CardProcess(pid=7, vram_gb=15, user="ben", name="python"))
    lab.read("a", 1, CardProcess(pid=8, vram_gb=0.3, user="gdm", name="Xorg"))
    assert "python (pid 7, ben) holds 15" in lab.verdict(lab.job(gpus=2)).cards[0].text
    assert where(lab.submit(gpus=1)) == ("a", [1])
    assert lab.verdict(lab.job(vram_gb=9)).verdict == "wait"
    assert where(lab.submit(vram_gb=8)) == ("a", [0])


def test_memory_under_no_process_is_outside(lab):
    lab.host(cards=[24])
    lab.read("a", 0, used_gb=12)
    assert parts(lab.budget()) == (0, 0, 12, 11.5)


def test_a_job_on_a_card_that_it_was_not_given_counts_there_too(lab):
    lab.host(cards=[24, 24])
    stray = lab.submit(gpus=1)
    lab.read("a", 1, (stray, 20))
    waiting = lab.submit(vram_gb=10)
    assert not waiting.live
    lab.finish(stray)
    assert waiting.live


def test_an_ended_jobs_memory_is_free_before_the_next_reading(lab):
    lab.host(cards=[24])
    first, second = lab.submit_many(2, gpus=1)
    lab.read("a", 0, (first, 22))
    lab.finish(first)
    assert second.live


def test_a_process_of_unknown_size_is_not_counted_twice(lab):
    lab.host(cards=[24])
    lab.read("a", 0, (lab.submit(vram_gb=10), None), used_gb=13)
    assert parts(lab.budget()) == (10, 0, 3, 10.5)


def test_unified_memory_is_one_pool_with_the_ram(lab):
    worker = lab.host(cards=[{"unified": True}], ram_gb=128)
    assert lab.submit(vram_gb=60, ram_gb=20).live
    assert host_budget(worker).free_ram_gb == 48
    assert [lab.verdict(lab.job(ram_gb=gb)).verdict for gb in (40, 50)] == ["now", "wait"]
    assert lab.verdict(lab.job(vram_gb=30, ram_gb=20)).verdict == "wait"
    assert lab.verdict(lab.job(vram_gb=100, ram_gb=40)).verdict == "never"


def test_jobs_of_a_replaced_database_keep_their_cards(lab):
    lab.host(cards=[24, 24])
    lab.change("a", unknown_attempts={"9.0.f": Claim(gpus=1, cards=["a-0"], exclusive=True)})
    assert [where(job) for job in lab.submit_many(2, gpus=1)] == [("a", [1]), None]
