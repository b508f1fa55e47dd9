"""Environments that are stored as changes to a shared base."""

import json
import random
from contextlib import closing

import pytest
from sqlalchemy import select, update

from gpudeck.models.slurm import SlurmJob
from gpudeck.models.state import State
from gpudeck_broker.core.environments import lacks_values
from gpudeck_broker.store import StoreUnavailable, tables
from gpudeck_broker.store.backends import create_backend
from tests.support.records import SPECIAL_TEXT, adding, changing, job

SHELL = {f"VAR_{n}": f"<value {n}>" + "x" * 40 for n in range(40)} | {"ODD": SPECIAL_TEXT, "E": ""}


@pytest.fixture
def stored(url):
    """A function that returns the stored texts of the bases, and of the specs' own variables."""

    def read():
        with backend.snapshot() as connection:
            bases = connection.scalars(select(tables.base_environments.c.variables)).all()
            return bases, connection.scalars(select(tables.specs.c.env)).all()

    with closing(create_backend(url)) as backend:
        yield read


def test_an_owners_jobs_store_only_their_differences(db, stored):
    envs = [SHELL | {"SEED": "0"}, SHELL | {"SEED": "1"}, SHELL, SHELL | {"E": "e", "NEW": ""}]
    jobs = [job(n, env=env) for n, env in enumerate(envs, 1)]
    db.commit(adding(*jobs[:2]))
    db.load()
    db.commit(adding(*jobs[2:]))
    bases, own = stored()
    assert len(bases) == 1 and max(map(len, own)) < 40
    for found in (jobs, db.history.jobs(range(5)), db.load().jobs):
        assert [each.spec.request.env for each in found] == envs


def test_owners_share_nothing(db, stored):
    db.commit(adding(job(1, env=SHELL, owner="ada"), job(2, env=SHELL, owner="bob")))
    first, second = (each.spec.request.env for each in db.load().jobs)
    assert len(stored()[0]) == 2 and first.base is not second.base


def test_an_owner_who_alternates_between_shells_has_a_base_for_each(db, stored):
    other = {name: value + "y" for name, value in SHELL.items()}
    db.commit(adding(*(job(n, env=[SHELL, other][n % 2]) for n in range(1, 9))))
    assert len(stored()[0]) == 2


def test_a_lasting_change_is_not_stored_with_every_job(db, stored):
    activated = SHELL | {"PATH": "p" * 500}
    db.commit(adding(job(1, env=SHELL), *(job(n, env=activated) for n in range(2, 100))))
    bases, own = stored()
    assert len(bases) == 2 and sum(len(text) > 500 for text in own) < 6


def test_a_secret_goes_with_its_job_though_the_jobs_environment_is_a_base(db, stored):
    first = job(1, 5.0, env=SHELL | {"KEY": "hunter2"})
    db.commit(adding(first, job(2, env=SHELL), job(3, env=SHELL | {"KEY": "another"})))
    assert not lacks_values(first.spec.request.env)
    assert db.erase_env(10) == [1]
    assert "hunter2" not in str([stored(), first.spec.request.env.base])
    assert lacks_values(first.spec.request.env)
    assert db.history.job(1).spec.request.env == dict.fromkeys([*SHELL, "KEY"], "")

    db.commit(adding(job(4, env=SHELL | {"KEY": "hunter2"})))
    keys = [each.spec.request.env.get("KEY") for each in db.load().jobs]
    assert keys == [None, "another", "hunter2"]


def test_a_base_goes_with_its_last_job_even_if_that_was_never_erased(db, stored):
    db.commit(adding(job(1, 5.0, env=SHELL | {"KEY": "hunter2"}), job(2, 50.0, env=SHELL)))
    db.prune_jobs(10)
    assert "hunter2" not in str(stored()) and db.history.job(2).spec.request.env == SHELL
    db.prune_jobs(100)
    assert stored() == ([], [])
    db.commit(adding(job(3, env=SHELL)))
    assert db.load().jobs[0].spec.request.env == SHELL


def test_a_base_whose_commit_failed_is_not_used(db):
    db.commit(adding(job(1)))
    with pytest.raises(StoreUnavailable):
        db.commit(adding(job(2, env=SHELL), job(1)))  # job 1 exists
    db.commit(adding(job(3, env=SHELL)))
    assert db.load().jobs[-1].spec.request.env == SHELL


@pytest.mark.slow
def test_exactly_the_values_of_the_jobs_that_are_not_erased_are_stored(db, stored):
    rng = random.Random(1)
    shell, live, envs, sent = dict(SHELL), [], {}, set()
    for job_id in range(1, 61):
        shell[f"VAR_{rng.randrange(40)}"] = f"<value {rng.randrange(60)}>" + "y" * 40
        envs[job_id] = {name: value for name, value in shell.items() if rng.random() < 0.95}
        sent.update(value for value in envs[job_id].values() if value.startswith("<"))
        live.append(job(job_id, env=envs[job_id], owner=rng.choice(["ada", "bob"])))
        db.commit(adding(live[-1]))
        if rng.random() < 0.7:
            ended = live.pop(rng.randrange(len(live)))
            ended.state, ended.finished_at = State.COMPLETED, 5.0
            db.commit(changing(ended))
            rng.choice([db.erase_env, db.prune_jobs])(10)
        if job_id % 10 == 0:
            live = db.load().jobs
        assert all(each.spec.request.env == envs[each.id] for each in live)
        needed = {value for each in live for value in envs[each.id].values()}
        text = str([stored(), [each.spec.request.env.base for each in live]])
        assert {value for value in sent if value in text} == sent & needed


def test_a_batch_jobs_options_are_loaded_as_they_were_given(db):
    options = SlurmJob(ntasks=2, partition="fast")
    db.commit(adding(job(1, slurm=options)))
    assert db.load().jobs[0].spec.request.slurm == options


def test_a_spec_as_the_first_release_stored_it_is_loaded_and_erased(db, stored):
    db.commit(adding(job(1, 5.0)))
    details = {"nonce": "n", "owner": "ada", "timings": [{"name": "match", "ms": 0.5}]}
    with db._writer.transaction() as connection:
        connection.execute(
            update(tables.specs).values(env=json.dumps(SHELL), details=json.dumps(details))
        )
    spec = db.load().recent_jobs[0].spec
    assert (spec.request.env, spec.timings.by_stage()) == (SHELL, {"match": 0.5})
    assert db.erase_env(10) == [1] and "<value" not in str(stored())
