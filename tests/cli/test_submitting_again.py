"""What a second `rerail submit` keeps, and what it says has changed."""

import pytest

from rerail.errors import RerailError
from rerail_cli.cluster import templates
from rerail_cli.cluster.submission import Submission, changed_files, changes

SCRIPT = {"data": {"a.py": "pass"}}
FIRST = Submission(
    {"name": "job"},
    {"data": {"a.py": "pass", templates.REQUIREMENTS: "six"}},
    {"script": "a.py", "workers": 5, "image": "mine:1"},
    {"url": "s3://bucket", "keep": 7, "path": "old"},
    template={"spec": {"nodeSelector": {"pool": "a"}}},
    secrets=["keys"],
)


def again(spec=None, checkpoint=None, **more):
    code, job = FIRST.objects()
    wish = Submission({"name": "job"}, SCRIPT, {"script": "a.py", **(spec or {})}, checkpoint or {}, **more)
    new_code, new = wish.objects(job["spec"], code)
    return new["spec"], [*changes(job["spec"], new["spec"]), *changed_files(code, new_code)]


def test_what_is_not_given_stays():
    assert again() == (FIRST.objects()[1]["spec"], [])


def test_a_new_image_and_template_keep_the_secrets_and_the_requirements():
    spec, said = again({"image": "mine:2"}, template={"spec": {"nodeSelector": {"pool": "b"}}})
    (installer,) = spec["template"]["spec"]["initContainers"]
    assert (installer["image"], installer["envFrom"]) == ("mine:2", [{"secretRef": {"name": "keys"}}])
    assert said == [
        'image: "mine:1" -> "mine:2"',
        "template.spec.initContainers: changed",
        "template.spec.nodeSelector.pool: changed",
    ]


def test_secrets_and_requirements_can_be_replaced_or_dropped():
    assert templates.secrets_of(again(secrets=["other"])[0]["template"]) == ["other"]
    spec, said = again(secrets=[""], keeps_requirements=False)
    assert spec["template"] == {"spec": {"nodeSelector": {"pool": "a"}, "containers": [{"name": "trainer"}]}}
    assert f"{templates.REQUIREMENTS}: removed" in said


def test_a_templates_own_secret_goes_with_the_template_and_not_with_the_flag():
    def template(secret):
        return {"spec": {"containers": [{"name": "trainer", "envFrom": [{"secretRef": {"name": secret}}]}]}}

    def secrets(old, **given):
        spec = Submission({"name": "job"}, SCRIPT, {"script": "a.py"}, {}, **given).objects(old)[-1]["spec"]
        return spec, [source["secretRef"]["name"] for source in spec["template"]["spec"]["containers"][0]["envFrom"]]

    first, _ = secrets(None, template=template("prod"), secrets=["keys"])
    assert secrets(first, template=template("dev"))[1] == ["dev", "keys"]
    assert secrets(first, secrets=["tracker"])[1] == ["prod", "tracker"]


def test_only_a_fresh_start_moves_the_run():
    with pytest.raises(RerailError, match="keeps its run in s3://bucket"):
        again(checkpoint={"claimName": "other"})
    checkpoint = again(checkpoint={"claimName": "other", "fresh": True})[0]["checkpoint"]
    assert checkpoint == {"claimName": "other", "fresh": True, "every": "auto", "keep": 7, "keepHistory": 10}
