"""The files, and the parts of pages, that follow from the code. `make generate` rewrites them."""

import re

import typer
import yaml

from rerail.agent import metrics as worker
from rerail_cli.main import app
from rerail_controller import metrics as controller
from rerail_controller.kubernetes import crd
from rerail_controller.spec import JobSpec
from rerail_controller.status import Status
from tests.launching import ROOT


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(
        "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in line) + " |\n" for line in lines
    )


def limit(field):
    if "maximum" in field:
        return f"{int(field['minimum'])}\N{EN DASH}{int(field['maximum'])}"
    forms = {"minimum": "from {}", "maxLength": "{} characters", "maxItems": "{} items"}
    return next((form.format(int(field[key])) for key, form in forms.items() if key in field), "")


def spec_rows(schema, prefix=""):
    for name, field in schema["properties"].items():
        default = "required" if name in schema.get("required", []) else str(field.get("default", "")).lower()
        yield [f"`{prefix}{name}`", field["description"], default, limit(field)]
        if "properties" in field:
            yield from spec_rows(field, f"{prefix}{name}.")


def listed(names):
    return ", ".join(f"`{name}`" for name in names)


def status_fields():
    """A table of the fields that most users read, and the names of the others."""
    fields = crd.schema(Status, defaults=False)["properties"]
    common = ("phase", "message", "conditions", "lastFailure", "export")
    others = [name for name, field in fields.items() if "description" in field and name not in common]
    rows = [[f"`{name}`", fields[name]["description"]] for name in common]
    explained = f"`kubectl explain trainingjob.status` describes the other fields: {listed(others)}.\n"
    return f"{table(['Field', 'Meaning'], rows)}\n{explained}"


def alerts():
    rules = yaml.safe_load((ROOT / "k8s/prometheus/alerts.yml").read_text())["groups"][0]["rules"]
    by_severity = {"critical": [], "warning": [], "info": []}
    for rule in rules:
        by_severity[rule["labels"]["severity"]].append(rule["alert"])
    return table(["Severity", "Alerts"], [[severity, listed(names)] for severity, names in by_severity.items()])


def metric_tables():
    workers = [[f"`{name}`", text] for name, text in (*worker.GAUGES.items(), worker.MODEL_METRIC)]
    workers += [[f"`{name}`", text] for name, (_, text) in worker.COUNTERS.items()]
    jobs = [
        [f"`{name}` by {listed(labels)}" if labels else f"`{name}`", text]
        for name, (_, labels, text) in controller.JOB_METRICS.items()
    ]
    jobs += [[f"`{name}`", text] for name, text in controller.CONTROLLER_METRICS.items()]
    return {
        "worker metrics": table(["Metric", "Meaning"], workers),
        "controller metrics": table(["Metric", "Meaning"], jobs),
    }


def command_rows(group, prefix=""):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from command_rows(command, f"{name} ")
        else:
            flags = [option.opts[0] for option in command.params if option.opts[0].startswith("--")]
            shown = [
                f"`{flag}`" for flag in flags if flag not in ("--namespace", "--context", "--kubeconfig", "--json")
            ]
            yield [f"`{prefix}{name}`", command.help, " ".join(shown)]


def files():
    parts = {
        "spec": table(["Field", "Meaning", "Default", "Limit"], spec_rows(crd.schema(JobSpec, defaults=True))),
        "status": status_fields(),
        "alerts": alerts(),
        "commands": table(["Command", "What it does", "Options"], command_rows(typer.main.get_command(app))),
        **metric_tables(),
    }
    found = {ROOT / "k8s/crd.yaml": crd.text(), ROOT / "charts/rerail/crds/crd.yaml": crd.text()}
    found[ROOT / "charts/rerail/alerts.yml"] = (ROOT / "k8s/prometheus/alerts.yml").read_text()
    for page in sorted((ROOT / "docs").glob("*.md")):
        marked = r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)"
        found[page] = re.sub(
            marked, lambda match: match[1] + parts.pop(match[2]) + match[3], page.read_text(), flags=re.DOTALL
        )
    assert not parts, f"no page has a place for {list(parts)}"
    return found


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
