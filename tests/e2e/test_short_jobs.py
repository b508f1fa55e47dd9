"""Very short jobs, which are assigned ahead of time, on a real broker and agent."""

from itertools import accumulate

import pytest

from gpudeck import JobRequest
from tests.support.waiting import until

pytestmark = pytest.mark.slow

JOBS, CPUS = 400, 2
# Two members run on for longer than the agent holds a job for their CPUs.
SCRIPT = """
echo start $GPUDECK_ARRAY_INDEX >> record
case $GPUDECK_ARRAY_INDEX in 100|101) sleep 3 ;; esac
echo end >> record
"""


def test_each_runs_once_and_within_the_hosts_cpus_through_surprises_and_crashes(fleet, tmp_path):
    agent = fleet.start_agent("a", "--cpus", CPUS)
    record = tmp_path / "record"
    record.touch()
    request = JobRequest(cmd=["sh", "-c", SCRIPT], cwd=str(tmp_path), count=JOBS)
    array = fleet.client.submit_array(request)
    for index, process in ((170, fleet.broker), (280, agent)):
        until(lambda index=index: f"start {index}\n" in record.read_text())
        process.kill()
        process.start()
    assert fleet.client.wait_array(array.array_id).states == {"completed": JOBS}
    lines = record.read_text().splitlines()
    assert sorted(int(line.split()[1]) for line in lines if line != "end") == list(range(JOBS))
    assert max(accumulate(-1 if line == "end" else 1 for line in lines)) <= CPUS
