"""What the form does, apart from how it looks: check the texts, and send them."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from gpudeck.client.asynchronous import connection_of
from gpudeck.errors import GpudeckError, Refused
from gpudeck.home import Home
from gpudeck.models.base import Problem
from gpudeck.models.job import Job
from gpudeck.models.validation import refusal
from gpudeck.staging.bundle import STAND_IN
from gpudeck.staging.live_tree import live_tree_warnings
from gpudeck.submitting.environment import current_folder
from gpudeck.submitting.options import equivalent_command
from gpudeck_tui.feed import Feed
from gpudeck_tui.submit.fields import Texts, in_own_words
from gpudeck_tui.submit.memory import Draft, Memory, drafts
from gpudeck_tui.submit.offers import WayOut, way_back, ways_out
from gpudeck_tui.submit.purpose import Edit, NewJob, Purpose, Rerun, Sent
from gpudeck_tui.submit.reading import Reading, read_form, refilled_values
from gpudeck_tui.submit.shipping import Shipping
from gpudeck_tui.submit.verdict import Verdict

_NO_COMMAND = Problem(field="cmd", message="Type the command to run.")


class Form:
    def __init__(self, feed: Feed, home: Home, rerun: Job | None, edit: Job | None) -> None:
        client, old = feed.client, rerun or edit
        self._here = _here()
        self._old, self.is_new = old, old is None
        self.purpose: Purpose = NewJob(client, home, self._here)
        if old:
            self.purpose = Rerun(client, old) if rerun else Edit(client, old)
        self._memory = Memory(home, ",".join(connection_of(client).urls))
        self._remembered = self._memory.folder_choice() if self.is_new else {}
        self._shipping = Shipping(client, self._here)
        self._drafts = drafts(feed)
        self.history = self._memory.commands()
        self.draft = self._drafts.get(self.purpose.title) or Draft(self.fresh_texts())

    def fresh_texts(self) -> dict[str, str]:
        return {**self.purpose.before, **self._remembered}

    def read(self) -> Reading:
        reading = read_form(self.draft.texts, self.purpose.before)
        if self._old:
            reading.problems += refilled_values(self._old, reading.fields.get("cmd", []))
        return reading

    @property
    def has_command(self) -> bool:
        return bool(self.draft.texts.get("cmd", "").strip())

    def equivalent(self) -> str | None:
        """None while a field cannot be read: the command would silently lack it."""
        reading = self.read()
        if reading.problems:
            return None
        return equivalent_command(reading.fields, self.purpose.verb, reading.flags)

    def keep_draft(self) -> None:
        self._drafts[self.purpose.title] = self.draft

    def remember(self, way: WayOut) -> None:
        if way.is_about_folder and self.is_new:
            self._remember_folder({} if way == way_back(self._here) else way.texts)

    async def check(self) -> Verdict:
        reading, bundle = self.read(), None
        if reading.problems or not self.has_command:
            return Verdict(reading.problems)
        try:
            if reading.is_staged:
                bundle = await self._shipping.survey(reading)
                reading.fields |= bundle.origin_fields() | STAND_IN
                cmd, env = self.purpose.command_and_env(reading)
                warnings = await asyncio.to_thread(live_tree_warnings, bundle, cmd, env)
                reading.fields["local_warnings"] = warnings
            preflight = await self.purpose.check(reading)
        except GpudeckError as error:
            return self.verdict_on(error)
        problems = preflight.validation.problems
        return replace(self._verdict(problems), preflight=preflight, bundle=bundle)

    async def send(self, show_upload: Callable[[int, int], None]) -> Sent:
        reading, key, texts = self.read(), self.draft.key(), dict(self.draft.texts)
        if problems := reading.problems + [_NO_COMMAND] * (not self.has_command):
            raise refusal(problems)
        if reading.is_staged:
            reading.fields |= await self._shipping.send(reading, show_upload)
        sent = await self.purpose.send(reading, key)
        self._drafts.pop(self.purpose.title, None)
        self._memory.add_command(texts["cmd"].strip())
        if self._remembered and not self._remembered.items() <= texts.items():
            self._remember_folder({})
        return sent

    def verdict_on(self, error: GpudeckError) -> Verdict:
        problems = error.problems if isinstance(error, Refused) else []
        return self._verdict(problems or [Problem(message=str(error))])

    def _verdict(self, problems: list[Problem]) -> Verdict:
        ways = ways_out(problems, self._here)
        if not ways and self._remembered and self._remembered.items() <= self.draft.texts.items():
            ways = [way_back(self._here)]
        return Verdict([in_own_words(problem) for problem in problems], ways=ways)

    def _remember_folder(self, texts: Texts) -> None:
        self._remembered = dict(texts)
        self._memory.choose_folder(texts)


def _here() -> str:
    try:
        return current_folder()
    except GpudeckError:
        return ""
