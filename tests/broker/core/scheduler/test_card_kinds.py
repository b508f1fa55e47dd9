import pytest

from gpudeck.models.worker import CardFault, CardProcess
from gpudeck_broker.core.scheduler.card_kinds import is_model, short_model
from tests.support.scheduler_harness import location_of

A100 = {"model": "NVIDIA A100-SXM4-80GB", "total_gb": 80}
RTX = {"model": "NVIDIA GeForce RTX 4090", "total_gb": 24}
MI300 = {"model": "AMD Instinct MI300X", "total_gb": 192, "vendor": "amd"}


def slices(count):
    model = "NVIDIA A100-SXM4-80GB MIG 1g.10gb"
    return [{"uuid": f"MIG-{n}", "model": model, "total_gb": 10} for n in range(count)]


@pytest.mark.parametrize(
    ("name", "matching", "others"),
    [
        (A100["model"], ["a100", "A100-80GB", "h100, a100", "nvidia"], ["a10", "a100 40gb", ","]),
        (RTX["model"], ["4090", "rtx4090", "RTX_4090"], ["409", "rtx 3090"]),
        ("NVIDIA RTX A1000", ["a1000"], ["a100"]),
        ("NVIDIA L40S", ["l40s"], ["l40", "l4"]),
        (slices(1)[0]["model"], ["1g.10gb", "a100 mig"], ["a100", "2g.20gb"]),
    ],
)
def test_a_model_is_matched_by_whole_words(name, matching, others):
    assert [model for model in [*matching, *others] if is_model(name, model)] == matching
    assert short_model(name) == matching[0]


def test_a_job_gets_the_model_that_it_names_and_waits_for_it(harness):
    harness.add_host(cards=[RTX, A100])
    first, second = (harness.submit(gpu_model="a100") for _ in range(2))
    assert (location_of(first), location_of(second)) == (("a", [1]), None)
    assert harness.wait_reason(second) == "needs 1 whole GPU (a100); none is free"
    assert harness.verdict(second).cards[0].text == "not a100"


def test_a_host_with_too_few_of_a_model_says_what_it_has(harness):
    harness.add_host(cards=[RTX, RTX, A100])
    verdict = harness.verdict(harness.make_job(gpus=2, gpu_model="a100"))
    assert (verdict.verdict, verdict.summary) == (
        "never",
        "needs 2 × a100; a has 2 × NVIDIA GeForce RTX 4090, 1 × NVIDIA A100-SXM4-80GB",
    )


def test_only_cards_of_the_model_count_towards_its_memory(harness):
    harness.add_host(cards=[RTX, A100])
    verdict = harness.verdict(harness.make_job(vram_gb=40, gpu_model="4090"))
    assert verdict.summary == "needs 40G on one GPU; a has at most 24G"


def test_beside_nvidia_cards_a_job_gets_amd_cards_only_by_naming_them(harness):
    harness.add_host("amd", [MI300] * 4)
    harness.add_host("nv", [RTX])
    plain, waiting = harness.submit(gpus=1), harness.submit(gpus=1)
    assert (location_of(plain), location_of(waiting)) == (("nv", [0]), None)
    assert "--gpu-vendor amd" in harness.verdict(waiting, "amd").summary
    assert harness.submit(gpu_vendor="amd").live.task.host == "amd"
    assert harness.submit(gpu_model="mi300x").live.task.host == "amd"
    assert harness.submit(gpus=1, host_pin="amd").live.task.host == "amd"


def test_a_fleet_of_amd_cards_alone_gives_them_to_any_job(harness):
    harness.add_host("nv", [RTX], cpus=0)
    harness.add_host("amd", [MI300] * 2)
    plain, named = harness.submit(gpus=1), harness.submit(gpu_vendor="nvidia")
    assert not plain.live
    del harness.workers["nv"]
    harness.scheduler.worker_changed("nv")
    harness.plan()
    assert (location_of(plain), location_of(named)) == (("amd", [0]), None)
    harness.add_host("nv", [RTX], cpus=0)
    assert not harness.submit(gpus=1).live


def test_a_job_of_several_cards_gets_whole_cards_and_not_mig_slices(harness):
    harness.add_host(cards=[A100, A100, *slices(3)])
    first, second = harness.submit(gpus=2), harness.submit(gpus=2)
    assert (location_of(first), location_of(second)) == (("a", [0, 1]), None)
    assert "MIG slices" in harness.verdict(harness.make_job(gpus=3)).summary
    assert location_of(harness.submit(gpus=2, gpu_model="1g.10gb")) == ("a", [2, 3])


def test_a_card_in_exclusive_process_mode_takes_one_share(harness):
    harness.add_host(cards=[RTX | {"exclusive_process": True}])
    first, second = harness.submit(vram_gb=2), harness.submit(vram_gb=2)
    assert first.live and not second.live
    assert "exclusive-process mode" in harness.verdict(second).cards[0].text
    harness.finish(first)
    assert second.live


@pytest.mark.parametrize("resources", [{"gpus": 1}, {"vram_gb": 2}])
@pytest.mark.parametrize("graphics_only", [True, False])
def test_an_outside_context_takes_a_card_in_exclusive_process_mode(
    harness, resources, graphics_only
):
    harness.add_host(cards=[RTX | {"exclusive_process": True}])
    harness.report_processes("a", 0, CardProcess(pid=7, vram_gb=0.1, graphics_only=graphics_only))
    assert bool(harness.submit(**resources).live) == graphics_only


def test_a_card_with_a_fault_takes_no_job(harness):
    fault = CardFault(reason="Xid 79", remedy="Reboot the host.")
    harness.add_host(cards=[RTX | {"fault": fault}, RTX])
    first, second = harness.submit(gpus=1), harness.submit(vram_gb=1)
    assert (location_of(first), location_of(second)) == (("a", [1]), None)
    assert harness.verdict(second).cards[0].text == "faulty: Xid 79"
