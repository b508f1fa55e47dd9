import re
import tomllib
from pathlib import Path

from gpudeck_broker.core.presets import Profile, Project
from gpudeck_broker.core.scheduler import Policy

MANUAL = (Path(__file__).parents[4] / "docs" / "scheduling.md").read_text()


def test_the_manual_lists_every_setting_with_its_default():
    rows = dict(re.findall(r"^\| `(\w+)` \| (\S+) \|", MANUAL, re.MULTILINE))
    lines = [f"{key} = {value.strip('`')}" for key, value in rows.items() if value != "none"]
    assert rows.keys() == Policy.model_fields.keys()
    assert Policy(**tomllib.loads("\n".join(lines))).model_dump() == Policy().model_dump()


def test_the_manuals_example_is_valid():
    example = tomllib.loads(MANUAL.split("```toml")[1].split("```")[0])
    assert Project(**example["projects"]["vision"]).defaults.max_wall_s == 48 * 3600
    assert Profile(**example["profiles"]["eval"]).vram_gb == 6
