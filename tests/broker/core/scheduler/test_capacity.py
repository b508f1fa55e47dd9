from gpudeck.models.agent import Claim
from gpudeck.models.worker import CardProcess
from gpudeck_broker.core.scheduler import host_budget
from tests.support.scheduler_harness import location_of, running


def parts(budget):
    return budget.used_gb, budget.reserved_gb, budget.outside_gb, budget.free_gb


def test_memory_counts_before_it_is_allocated_and_only_once_after(harness):
    harness.add_host(cards=[24])
    first, second = running(harness.submit_many(5, vram_gb=10))
    assert parts(harness.budget()) == (0, 20, 0, 3.5)
    assert not harness.report_processes("a", 0, (first, 10), (second, 9))
    assert parts(harness.budget()) == (19, 1, 0, 3.5)
    harness.wait(30)
    assert len(harness.started) == 2


def test_a_job_that_takes_more_than_it_reserved_counts_with_that(harness):
    harness.add_host(cards=[24])
    harness.report_processes("a", 0, (harness.submit(vram_gb=4), 20))
    assert parts(harness.budget()) == (20, 0, 0, 3.5)
    assert not harness.submit(vram_gb=4).live


def test_the_drivers_share_and_the_margin_are_left(harness):
    harness.add_host(cards=[{"total_gb": 24, "driver_gb": 1.5}])
    assert len(running(harness.submit_many(30, vram_gb=1))) == 22


def test_a_desktop_leaves_a_card_whole_and_a_colleagues_run_does_not(harness):
    harness.add_host(cards=[24, 24])
    harness.report_processes("a", 0, CardProcess(pid=7, vram_gb=15, user="ben", name="python"))
    harness.report_processes("a", 1, CardProcess(pid=8, vram_gb=0.3, user="gdm", name="Xorg"))
    assert "python (pid 7, ben) holds 15" in harness.verdict(harness.make_job(gpus=2)).cards[0].text
    assert location_of(harness.submit(gpus=1)) == ("a", [1])
    assert harness.verdict(harness.make_job(vram_gb=9)).verdict == "wait"
    assert location_of(harness.submit(vram_gb=8)) == ("a", [0])


def test_memory_under_no_process_is_outside(harness):
    harness.add_host(cards=[24])
    harness.report_processes("a", 0, used_gb=12)
    assert parts(harness.budget()) == (0, 0, 12, 11.5)


def test_a_job_on_a_card_that_it_was_not_given_counts_there_too(harness):
    harness.add_host(cards=[24, 24])
    stray = harness.submit(gpus=1)
    harness.report_processes("a", 1, (stray, 20))
    waiting = harness.submit(vram_gb=10)
    assert not waiting.live
    harness.finish(stray)
    assert waiting.live


def test_an_ended_jobs_memory_is_free_before_the_next_reading(harness):
    harness.add_host(cards=[24])
    first, second = harness.submit_many(2, gpus=1)
    harness.report_processes("a", 0, (first, 22))
    harness.finish(first)
    assert second.live


def test_a_process_of_unknown_size_is_not_counted_twice(harness):
    harness.add_host(cards=[24])
    harness.report_processes("a", 0, (harness.submit(vram_gb=10), None), used_gb=13)
    assert parts(harness.budget()) == (10, 0, 3, 10.5)


def test_unified_memory_is_one_pool_with_the_ram(harness):
    worker = harness.add_host(cards=[{"unified": True}], ram_gb=128)
    assert harness.submit(vram_gb=60, ram_gb=20).live
    assert host_budget(worker).free_ram_gb == 48
    assert [harness.verdict(harness.make_job(ram_gb=gb)).verdict for gb in (40, 50)] == [
        "now",
        "wait",
    ]
    assert harness.verdict(harness.make_job(vram_gb=30, ram_gb=20)).verdict == "wait"
    assert harness.verdict(harness.make_job(vram_gb=100, ram_gb=40)).verdict == "never"


def test_jobs_of_a_replaced_database_keep_their_cards(harness):
    harness.add_host(cards=[24, 24])
    harness.change_worker(
        "a", unknown_attempts={"9.0.f": Claim(gpus=1, cards=["a-0"], exclusive=True)}
    )
    assert [location_of(job) for job in harness.submit_many(2, gpus=1)] == [("a", [1]), None]
