"""The manual and the manifests say what the code does."""

import ast
import inspect
import re

import yaml

from rerail_cli.client import Client
from rerail_controller.spec import JobSpec
from rerail_controller.status import Status
from tests import generated
from tests.launching import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples/README.md"])
MOST_WORDS_IN_A_CELL = 30


def test_what_is_generated_is_current():
    stale = [str(path.relative_to(ROOT)) for path, text in generated.files().items() if path.read_text() != text]
    assert not stale, "run `make generate`"


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, href) for page in PAGES for href in re.findall(r"\]\(([^):]+)\)", page.read_text())]
    assert links
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), (page, link)
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], (
                page,
                link,
            )


def test_no_table_cell_is_a_paragraph():
    rows = [(page.name, row) for page in PAGES for row in re.findall(r"^\|.*", page.read_text(), re.MULTILINE)]
    cells = [(name, cell) for name, row in rows for cell in re.split(r"(?<!\\)\|", row)]
    assert cells
    assert [(name, cell) for name, cell in cells if len(cell.split()) > MOST_WORDS_IN_A_CELL] == []


def test_the_tutorial_shows_the_job_that_it_applies():
    assert f"```yaml\n{(ROOT / 'k8s/example/digits.yaml').read_text()}```" in (ROOT / "docs/tutorial.md").read_text()


def test_each_line_of_the_diagrams_names_a_file_that_exists():
    diagrams = re.findall(r"```mermaid\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    files = [
        line.rpartition("(")[2].rstrip(")") for diagram in diagrams for line in diagram.splitlines() if ">>" in line
    ]
    paths = [file.replace("controller/", "../../controller/rerail_controller/") for file in files]
    assert len(diagrams) == 3
    assert [path for path in paths if not (ROOT / "worker/rerail" / path).is_file()] == []


def test_the_pipelines_examples_fit_the_job_and_its_status():
    page = (ROOT / "docs/pipelines.md").read_text()
    (step,), health = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", page, re.DOTALL))
    assert JobSpec.model_validate(yaml.safe_load(step["resource"]["manifest"])["spec"]).script
    assert set(re.findall(r"status\.(\w+)", f"{step} {health}")) <= Status().model_dump().keys()
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    calls = [
        node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call) and "client." in ast.unparse(node.func)
    ]
    assert len(calls) > 5
    for call in calls:
        inspect.signature(getattr(Client(), call.func.attr)).bind(
            *call.args, **{keyword.arg: 0 for keyword in call.keywords}
        )
