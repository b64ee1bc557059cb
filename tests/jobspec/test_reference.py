import json
import re

import pytest

from corelet.jobspec import JobFileError, load_job
from tests.support import reference_files

pytestmark = pytest.mark.reference


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value


def refusable_features(job):
    groups = job.get("TaskGroups", [])
    tasks = [task for group in groups for task in group.get("Tasks", [])]
    services = [service for owner in groups + tasks for service in owner.get("Services", [])]
    volumes = [volume for group in groups for volume in group.get("Volumes", {}).values()]
    used = {
        "multiregion": "Multiregion" in job,
        "Consul Connect": any("Connect" in service for service in services),
        "CSI": any("CSIPluginConfig" in task for task in tasks)
        or any(volume["Type"] == "csi" for volume in volumes),
    }
    return [feature for feature, is_used in used.items() if is_used]


@pytest.mark.parametrize("path", reference_files("jobs/*.hcl") + reference_files("jobs/*.json"))
def test_a_real_job_gives_nomads_values_or_names_the_feature_it_needs(path):
    answer = path.with_name(re.sub(r"\.nomad\.hcl$", ".json", path.name))
    expected = json.loads(answer.read_text())["Job"]
    if features := refusable_features(expected):
        with pytest.raises(JobFileError, match=f"does not support ({'|'.join(features)})"):
            load_job(path)
    else:
        # As text, because 1 == True and 1 == 1.0.
        actual = without_nulls(load_job(path).wire)
        assert json.dumps(actual, sort_keys=True, indent=1) == json.dumps(
            expected, sort_keys=True, indent=1
        )


@pytest.mark.parametrize("path", reference_files("jobs/*.hcl"))
def test_a_real_job_has_no_false_mistake(path):
    try:
        file = load_job(path)
    except JobFileError:
        return  # The test above judges these.
    if "NOMAD_LOCAL_DIR" in path.read_text():  # Nomad has no such variable either.
        with pytest.raises(JobFileError, match="NOMAD_LOCAL_DIR"):
            file.check()
    else:
        file.check()
