"""Jobs that record their own starts, and run until the test lets them end."""

from gpudeck import JobRequest
from tests.support.waiting import until

_SCRIPT = """
echo {i} >> starts
echo before {i}
until [ -e go ]; do sleep 0.1; done
echo after {i}
exit $(({i} % 2 * 7))
"""


class RecordedSweep:
    """A submitted sweep whose members of odd index fail."""

    def __init__(self, client, folder, count):
        self._folder = folder
        (folder / "starts").touch()
        request = JobRequest(cmd=["sh", "-c", _SCRIPT], cwd=str(folder), count=count)
        self.ids = client.submit_array(request).job_ids

    def starts(self):
        return sorted(map(int, (self._folder / "starts").read_text().split()))

    def await_starts(self, count):
        until(lambda: len(self.starts()) >= count, 120)

    def let_end(self):
        (self._folder / "go").touch()

    def check(self, client):
        """Assert that each job ran once, and has its true exit code and its whole log."""
        for index, job_id in enumerate(self.ids):
            job = client.wait(job_id, timeout_s=120)
            assert (job.exit_code, job.attempt) == (index % 2 * 7, 0), job
            assert client.read_log(job_id).data == f"before {index}\nafter {index}\n".encode()
        assert self.starts() == list(range(len(self.ids)))
