"""Which of NVML's reports take a card out, and for how long."""

import os
from dataclasses import replace

import psutil
import pytest

from gpudeck.models.agent import Welcome
from gpudeck.models.worker import CardReading
from gpudeck_agent.gpus.health import WatchedCards, run_health_check
from tests.support.agent import is_alive
from tests.support.nvml import Card, Code, mig_card
from tests.support.waiting import until

CARD = CardReading(uuid="GPU-7", index=3, model="card")


@pytest.fixture
def watch(open_source, tmp_path):
    def watch(*cards, boot="first"):
        return WatchedCards(open_source(*cards), tmp_path / "faults.json", boot)

    return watch


def welcome(**fields):
    return Welcome(version="1", heartbeat_s=2, **fields)


def test_each_condition_has_its_reason_and_remedy(open_source):
    cases = [
        ({"ecc": 0, "remapping": "0 0", "retirement": 0, "recovery": 0}, None, None),
        ({"ecc": 2}, "uncorrectable ECC errors", "--gpu-reset -i 1"),
        ({"remapping": "1 0"}, "awaits a reset", "--gpu-reset -i 2"),
        ({"retirement": 1}, "awaits a reset", "--gpu-reset -i 3"),
        ({"remapping": "1 1", "ecc": 9}, "row remapping has failed", "replaced"),
        ({"recovery": 1}, "asks for a reset", "--gpu-reset"),
        ({"recovery": 2}, "asks for a reboot", "Reboot"),
        ({"compute_mode": 2}, "allows no process", "--compute-mode=DEFAULT"),
    ]
    cards, _ = open_source(*(Card(answers=answers) for answers, *_ in cases)).read()
    assert cards[0].fault is None
    for card, (_, reason, remedy) in zip(cards[1:], cases[1:], strict=True):
        assert reason in card.fault.reason
        assert remedy in card.fault.remedy


def test_only_the_hardwares_own_slowdown_is_reported_and_it_is_no_fault(open_source):
    reasons = (0x01, 0x04, 0x20, 0x48, 0x88, 0x08)
    cards, _ = open_source(*(Card(answers={"clock_events": bits}) for bits in reasons)).read()
    slowdowns = [None, None, None, "too hot", "power brake", "too hot or short of power"]
    assert [card.slowdown for card in cards] == slowdowns
    assert not any(card.is_faulty for card in cards)


def test_an_xid_from_a_jobs_own_bug_takes_no_card_out(driver, watch):
    first, second = Card(), Card()
    watched = watch(first, second)
    driver.show(replace(first, xids=[13, 31, 43, 45, 109]), replace(second, xids=[31, 119]))
    cards = until(lambda: (cards := watched.read().cards)[1].fault and cards)
    assert cards[0].fault is None
    assert cards[1].fault.reason == "Xid 119, the GPU's firmware does not answer"


def test_a_fatal_xid_lasts_through_a_restart_until_a_reboot(driver, watch):
    card = Card()
    watched = watch(card)
    card.xids = [79]
    driver.show(replace(card, fails={"handle": Code.GPU_IS_LOST}))
    fault = until(lambda: watched.read().cards[0].fault)
    assert "fell off the bus" in fault.reason
    assert watch(card).read().cards[0].fault == fault
    assert watch(card, boot="second").read().cards[0].fault is None


def test_a_dismissed_xid_is_gone_but_a_condition_or_a_new_xid_is_not(driver, watch):
    card = Card()
    watched = watch(card)
    driver.show(replace(card, xids=[48], answers={"ecc": 1}))
    dismissal = welcome(dismissed_faults=[until(lambda: watched.read().cards[0].fault).id])
    watched.follow(dismissal)
    assert watched.read().cards[0].fault.reason == "uncorrectable ECC errors"
    driver.show(replace(card, xids=[48, 95]))
    until(lambda: "Xid 95" in watched.read().cards[0].fault.reason)
    watched.follow(dismissal)
    assert "Xid 95" in watched.read().cards[0].fault.reason


def test_a_cards_fault_is_that_of_all_its_slices(driver, watch):
    card = mig_card(10, 40)
    watched = watch(card)
    driver.show(replace(card, xids=[95]))
    until(lambda: all(piece.fault for piece in watched.read().cards))


def test_a_damaged_file_of_faults_does_not_stop_the_agent(watch, tmp_path):
    (tmp_path / "faults.json").write_bytes(b'{"first": {"GPU\xff')
    assert watch(Card()).read().cards[0].fault is None


def test_a_drained_host_lets_go_of_the_driver_and_then_sees_what_changed(driver, watch):
    def helpers():
        children = psutil.Process().children()
        return [
            each for each in children if is_alive(each.pid) and "nvml.py" in str(each.cmdline())
        ]

    watched = watch(Card())
    watched.read()
    assert (watched.pause(), len(helpers())) == (None, 1)
    watched.follow(welcome(drained=True))
    [card], _ = watched.pause()
    assert (card.total_gb, card.utilization, helpers()) == (24, None, [])
    driver.show(mig_card(10, 40))
    watched.follow(welcome())
    assert watched.pause() is None
    assert [card.total_gb for card in watched.read().cards if not card.lost] == [10, 40]


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ('test "$GPUDECK_GPU_INDEX $GPUDECK_GPU_UUID $SEEN" = "3 GPU-7 yes"', None),
        ("echo first; printf 'bad \\033[2Jmemory.\\n' >&2; exit 4", "code 4: bad \\x1b[2Jmemory"),
        ("no-such-check", "not found"),
    ],
)
def test_a_health_check_fails_with_its_last_line(command, reason):
    fault = run_health_check(command, CARD, {"SEEN": "yes"})
    assert fault.reason.endswith(reason) if reason else fault is None


def test_a_health_check_that_hangs_is_killed_with_its_children(tmp_path):
    os.mkfifo(tmp_path / "never")
    command = f"cat {tmp_path}/never & echo $! > {tmp_path}/pid; wait"
    assert "did not end within" in run_health_check(command, CARD, {}, timeout_s=0.5).reason
    until(lambda: not is_alive((tmp_path / "pid").read_text()))
