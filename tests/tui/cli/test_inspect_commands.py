import csv
import io
import json
import re
import subprocess
import sys

import pytest

from tests.support.cli import finish
from tests.support.waiting import until


def run_to_end(deck, *words):
    job_id = deck.submit(*words)
    deck("wait", job_id)
    return job_id


def plain(text):
    return re.sub(r"\x1b\[\d*m", "", text)


def test_list_filters(deck):
    first = run_to_end(deck, "--project", "filters", "--", "false")
    second = deck.submit("--project", "filters", "--hold", "--", "true")

    def ids(*flags):
        rows = deck.ok("list", "--project", "filters", *flags).out.splitlines()[1:]
        as_json = deck.ok("list", "--project", "filters", "--json", *flags).json
        assert [int(row.split()[0]) for row in rows] == [job["id"] for job in as_json][::-1]
        return [job["id"] for job in as_json]

    assert ids() == ids("--mine") == ids("--all") == [second, first]
    assert ids("--state", "failed,cancelled") == ids("--host", "box") == [first]
    assert ids("--state", "live") == ids("-n", 1) == [second]
    assert ids("--state", "held") == [second] and ids("--state", "ended") == [first]
    assert ids("--state", "held,failed") == [second, first]
    assert ids("--owner", "nobody") == ids("--warnings") == []


def test_a_long_queue_does_not_hide_what_runs(deck):
    running = deck.submit("--name", "the-old-one", "--", "sleep", "600")
    deck.until_state(running, "running")
    array = deck.submit("--count", 60, "--hold", "--", "true")
    ran = deck.ok("list")
    assert "the-old-one" in ran.out and "--all" in ran.err
    assert len(deck.ok("list", "--array", array, "--all").out.splitlines()) == 61


@pytest.mark.parametrize("columns", [50, 80, 120])
def test_tables_fit_the_terminal_and_are_whole_in_a_pipe(deck, columns):
    name = "long" * 40
    deck.submit("--name", name, "--hold", "--vram", "7G", "--", "true")
    run_to_end(deck, "--", "true")
    for verb in (["list"], ["workers", "--cards"], ["events"], ["usage"]):
        assert max(map(len, plain(deck.ok(*verb, columns=columns).out).splitlines())) <= columns
    assert name in deck.ok("list").out
    assert "\x1b" not in deck.ok("list").out
    assert "\x1b" not in deck.ok("list", columns=columns, env={"NO_COLOR": "1"}).out


def test_a_cut_command_keeps_its_end(deck):
    array = deck.submit("--count", 2, "--hold", "--", "echo", "長" * 80, "--seed", "{i}")
    rows = plain(deck.ok("list", "--array", array, columns=80).out).splitlines()[1:]
    assert [re.search(r"echo 長+…長* --seed (\d)", row)[1] for row in rows] == ["0", "1"]
    assert all(len(row) + row.count("長") <= 80 for row in rows)


def test_users_text_stays_text(deck):
    job_id = run_to_end(deck, "--name", "[/data] [b x", "--", "echo", "\x1b]0;title\x07\n")
    for verb in (["list"], ["status", job_id]):
        assert "[/data] [b x" in deck.ok(*verb, columns=200).out
    for verb in ("status", "logs"):
        assert "\x1b]" not in deck.ok(verb, job_id, columns=200).out


def test_list_imports_no_other_commands_and_shows_the_same_in_a_process_of_its_own(deck):
    run_to_end(deck, "--vram", "2G", "--project", "imports", "--", "false")
    deck.submit("--count", 2, "--hold", "--project", "imports", "--", "true")
    code = (
        "import sys; from gpudeck_cli.main import main; main(['list', '--project', 'imports']);"
        "print(*sys.modules, file=sys.stderr)"
    )
    ran = subprocess.run(
        [sys.executable, "-c", code], env=deck.env, text=True, capture_output=True, check=True
    )
    modules = set(ran.stderr.split())
    commands = {name for name in modules if name.startswith("gpudeck_cli.commands.")}
    assert commands == {"gpudeck_cli.commands.inspect_jobs"}
    assert not modules & {"gpudeck_broker", "gpudeck_agent", "gpudeck_tui", "gpudeck_mcp"}
    assert ran.stdout == deck.ok("list", "--project", "imports", "--mine").out
    as_json = ["list", "--project", "imports", "--json"]
    assert deck.ok(*as_json).json == deck.ok(*as_json, "--mine").json


def test_a_command_loads_neither_httpxs_command_line_nor_models_that_it_does_not_use(deck):
    code = (
        "import sys; from gpudeck_cli.main import main; main();"
        "print(*sys.modules, file=sys.stderr); import click"
    )
    ran = subprocess.run(
        [sys.executable, "-c", code, "list"],
        env=deck.env,
        text=True,
        capture_output=True,
        check=True,
    )
    modules = set(ran.stderr.split())
    assert "httpx" in modules
    assert not modules & {"click", "rich", "gpudeck.models.worker", "gpudeck.models.booking"}
    assert "gpudeck.submitting.options" not in modules


@pytest.mark.parametrize(("proxy", "has_socks"), [("http://a:1", False), ("SOCKS://a:1", True)])
def test_a_command_loads_socks_support_only_if_a_socks_proxy_is_set(deck, proxy, has_socks):
    code = (
        "import sys; from gpudeck_cli.main import main; main();"
        "print(*sys.modules, file=sys.stderr); import socksio"
    )
    env = {name: value for name, value in deck.env.items() if not name.lower().endswith("_proxy")}
    # The broker is on loopback, so the proxy is never dialled.
    ran = subprocess.run(
        [sys.executable, "-c", code, "list"],
        env=env | {"all_proxy": proxy},
        text=True,
        capture_output=True,
        check=True,
    )
    assert ("socksio" in ran.stderr.split()) == has_socks


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        (["--gpus", 2], "2×GPU"),
        (["--vram", "7G"], "7G"),
        (["--gpus", 1, "--vram", "7G"], "1×7G"),
        (["--cpus", 2], "–"),
    ],
)
def test_list_shows_the_gpus_as_the_broker_resolved_them(deck, flags, shown):
    deck.submit(*flags, "--hold", "--", "true")
    header, row = deck.ok("list", "-n", 1).out.splitlines()
    assert row[header.index("GPU") :].split()[0] == shown


def test_status_shows_a_hold_only_while_it_lasts(deck):
    job_id = deck.submit("--hold", "--", "true")
    assert re.search(r"Hold +yes\n", deck.ok("status", job_id).out)
    deck.ok("release", job_id)
    assert "Hold" not in deck.ok("status", job_id).out


def test_a_wait_reason_does_not_repeat_the_verb(deck):
    parent = deck.submit("--hold", "--", "true")
    child = deck.submit("--depends-on", parent, "--", "true")
    assert deck.ok("why", child).out.startswith(f"Job {child} waits for ")
    assert deck.ok("why", parent).out.startswith(f"Job {parent} waits: ")
    dry_run = deck.ok("submit", "--depends-on", parent, "--dry-run", "--", "true")
    assert dry_run.out.startswith("The job would wait for ")


def test_the_cards_of_a_drained_host_are_not_called_free(deck):
    def card_states():
        return re.findall(r"box:\d .*?  (free|drained) ", deck.ok("workers", "box").out)

    until(lambda: card_states() == ["free", "free"])
    assert " 2/2 " in deck.ok("workers").out
    try:
        deck.ok("drain", "box", "--gpu", 0)
        assert card_states() == ["drained", "free"] and " 1/2 " in deck.ok("workers").out
        deck.ok("undrain", "box", "--gpu", 0)
        deck.ok("drain", "box")
        assert card_states() == ["drained", "drained"] and " 0/2 " in deck.ok("workers").out
    finally:
        deck.ok("undrain", "box", "--gpu", 0)
        deck.ok("undrain", "box")


def test_status(deck):
    job_id = run_to_end(deck, "--gpus", 1, "--env", "KEY=hush", "--shell", "--", "exit 3")
    shown = deck.ok("status", job_id).out
    assert re.search(r"State +failed\n", shown) and re.search(r"Exit code +3\n", shown)
    for text in (shown, deck.ok("list", "-n", 1, columns=200).out):
        assert re.search(r"box:\d \(simulated\)", text)
    assert "hush" not in shown + deck.ok("status", job_id, "--json").out
    assert len(deck.ok("status", f"{job_id}-{job_id + 9}", "--json").json) == 1


def test_status_and_wait_of_an_array(deck):
    array = deck.submit("--count", 3, "--shell", "--", "exit $(( {i} * 4 ))")
    assert deck("wait", array).code == 4
    shown = deck.ok("status", array).out
    assert "1 completed, 2 failed" in shown and f"rerun --failed {array}" in shown
    assert deck("wait", array, "--json").json["states"]["failed"] == 2


@pytest.mark.parametrize("verb", ["status", "logs", "wait", "why", "cancel", "rerun", "fetch"])
@pytest.mark.parametrize("name", ["999999", "A999999"])
def test_an_unknown_job(deck, verb, name):
    [sentence] = deck.fails(verb, name).splitlines()
    assert "999999" in sentence


def test_wait_with_a_time_limit(deck):
    job_id = deck.submit("--hold", "--", "true")
    assert deck.run_in_subprocess("wait", job_id, "--timeout", "0.1").code == 124
    deck.ok("cancel", job_id)
    assert deck("wait", job_id).code == 1


def test_logs_are_exact_in_a_pipe_and_drawn_on_a_terminal(deck):
    job_id = run_to_end(deck, "--", "printf", r"one\r\ntwo\r\n1%%\r2%%\r3%%\n")
    assert deck.ok("logs", job_id).data == b"one\r\ntwo\r\n1%\r2%\r3%\n"
    assert deck.ok("logs", "-f", job_id).data == deck.ok("logs", job_id).data
    assert plain(deck.ok("logs", job_id, columns=80).out) == "one\ntwo\n3%\n"
    assert deck.ok("logs", job_id, "-n", 2).out == "two\n3%\n"
    assert deck.ok("logs", job_id, "-n", 1, "--json").json["tail"].strip() == "3%"


def test_the_last_lines_are_lines_as_drawn(deck):
    job_id = run_to_end(deck, "--shell", "--", r"echo real; printf '\r%s' {1..100000}")
    assert deck.ok("logs", job_id, "-n", 20).out == "real\n100000\n"


def test_logs_of_an_earlier_attempt(deck):
    job_id = run_to_end(deck, "--retries", 1, "--shell", "--", "echo $GPUDECK_ATTEMPT; false")
    assert deck.ok("logs", job_id).out == "1\n"
    assert deck.ok("logs", job_id, "--attempt", 0).out == "0\n"
    assert deck.ok("logs", job_id, "--attempt", 0, "-f").out == "0\n"
    assert "attempt" in deck.fails("logs", job_id, "--attempt", 5)


def test_why_names_the_holder_of_each_card(deck):
    holder = deck.submit("--gpus", 2, "--", "sleep", "600")
    deck.until_state(holder, "running")
    waiter = deck.submit("--vram", "7G", "--count", 2, "--", "true")
    cards = [row for row in deck.ok("why", waiter).out.splitlines() if re.match(r" +GPU \d", row)]
    assert len(cards) == 2 and all(str(holder) in row for row in cards)
    assert deck.ok("why", waiter, "--json").json["hosts"][0]["verdict"] == "wait"
    narrow = plain(deck.ok("why", waiter, columns=60).out).splitlines()
    assert max(map(len, narrow[2:])) <= 60
    assert f"job {holder}" in deck.ok("workers", "box").out


def test_workers(deck):
    assert re.search(r"box +online .*simulated", deck.ok("workers").out, re.IGNORECASE)
    assert len(deck.ok("workers", "--json").json[0]["gpus"]) == 2
    assert "did you mean 'box'?" in deck.fails("workers", "bxo")


def test_events(deck):
    job_id = run_to_end(deck, "--", "true")
    kinds = [event["event"] for event in deck.ok("events", "--job", job_id, "--json").json]
    assert kinds == ["job_submitted", "job_dispatched", "job_started", "job_completed"]
    assert "job_completed" in deck.ok("events", "--since", "1h", "-n", 1).out


def test_events_can_be_followed(deck):
    first = deck.submit("--project", "followed", "--hold", "--", "true")
    follower = deck.spawn("events", "-f", "--json", "--project", "followed")
    try:
        assert json.loads(follower.stdout.readline())["job_id"] == first
        deck.ok("cancel", first)
        assert json.loads(follower.stdout.readline())["event"] == "job_cancelled"
    finally:
        follower.terminate()
        finish(follower)


@pytest.mark.parametrize("project", ["=1+1", "@SUM(A1)", " -2+3", "＝1", '+";=1'])
def test_usage_as_csv_is_safe_in_a_spreadsheet(deck, project):
    run_to_end(deck, f"--project={project}", "--gpus", 1, "--", "false")
    until(lambda: project in [r["key"] for r in deck.ok("usage", "--by", "project", "--json").json])
    rows = csv.DictReader(io.StringIO(deck.ok("usage", "--by", "project", "--csv").out))
    [row] = [row for row in rows if row["project"] == f"'{project}"]
    assert (row["jobs"], row["failures"]) == ("1", "1")
