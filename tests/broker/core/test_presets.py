"""How projects and profiles supply a request's settings."""

import pytest

from gpudeck_broker.core.presets import Presets, Profile, Project


@pytest.fixture(autouse=True)
def configured(sim):
    sim.add_host(cards=[24], cpus=16, tags=["fast"])
    defaults = {"cpus": 2, "ram_gb": "8G", "env": {"A": "1", "B": "1"}, "requires": {"os": "linux"}}
    sim.presets = Presets(
        {
            "Vision": Project(priority=10, folders=["/data/vision"], defaults=defaults),
            "detection": Project(folders=["/data/vision/det/"], defaults={"profile": "small"}),
        },
        {"small": Profile(vram_gb="6G", cpus=4, env={"B": "2"}, commands=["eval*.py"])},
    )


def test_settings_are_merged_field_by_field_and_each_names_its_source(sim):
    options = {
        "vram_gb": 8,
        "env": {"C": "3"},
        "requires": {"needs": ["fast"]},
        "priority_delta": -1,
    }
    checked = sim.dry_run(project="Vision", profile="small", **options).validation
    names = ("vram_gb", "cpus", "ram_gb", "max_retries", "priority")
    assert [(checked.effective[name], checked.sources[name]) for name in names] == [
        (8, "request"),
        (4, "profile small"),
        (8, "project Vision"),
        (0, "default"),
        (9, "project Vision + priority_delta"),
    ]
    request = sim.submit(project="Vision", profile="small", **options).spec.request
    assert request.env == {"A": "1", "B": "2", "C": "3"}
    assert (request.requires.os, request.requires.needs) == ("linux", ["fast"])


def test_a_name_in_another_case_is_the_same_project_or_profile(sim):
    spec = sim.submit(project="vISION", profile="SMALL").spec
    assert (spec.request.project, spec.request.profile, spec.priority) == ("Vision", "small", 10)


@pytest.mark.parametrize(
    ("cwd", "project"),
    [
        ("/data/vision", "Vision"),
        ("/data/vision/det/run", "detection"),
        ("/data/vision/det/../seg", "Vision"),
        ("/data/visionary", None),
    ],
)
def test_the_nearest_folder_implies_the_project(sim, cwd, project):
    assert sim.submit(cwd=cwd).spec.request.project == project


def test_a_project_may_name_a_profile(sim):
    assert sim.submit(project="detection").spec.request.vram_gb == 6


def test_a_mistyped_profile_is_refused_and_a_mistyped_project_warned_of(sim):
    draft = sim.draft(project="vison", profile="smal")
    assert "did you mean 'small'" in draft.messages("error")[0]
    assert "did you mean 'Vision'" in draft.messages("warning")[0]
    assert not sim.draft(project="something else").problems


def test_a_command_pattern_only_suggests_its_profile(sim):
    draft = sim.draft(cmd=["python", "eval_all.py"])
    assert draft.problems[0].offers[0].changes == {"profile": "small"}
    assert (draft.ok, draft.spec.request.vram_gb) == (True, None)


@pytest.mark.parametrize("options", [{"gpus": 0}, {"requires": {"gpu": False}}])
def test_a_job_can_do_without_the_card_that_its_project_gives(sim, options):
    assert sim.submit(project="detection", **options).live.task.claim.gpus == 0


def test_a_profile_cannot_hold_what_only_a_job_can():
    with pytest.raises(ValueError, match="count can be set only on a job, not in the config"):
        Profile(count=3)
