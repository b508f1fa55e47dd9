"""What the job view asks the app to do; the app puts the questions and knows who may."""

from textual.message import Message


class Wish(Message):
    def __init__(self, action: str, job_id: int) -> None:
        super().__init__()
        self.action, self.job_id = action, job_id
