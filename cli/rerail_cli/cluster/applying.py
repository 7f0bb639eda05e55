"""Storing a submission: as a new job, as an edit, or in place of the job of its name."""

from dataclasses import dataclass, field

from rerail.errors import RerailError
from rerail_cli.cluster import records, submission, submitters
from rerail_cli.cluster.connection import Cluster, StoredJob
from rerail_cli.cluster.deleted_jobs import default_claim
from rerail_cli.cluster.records import Record, where
from rerail_cli.cluster.submission import Submission
from rerail_cli.cluster.submitters import Submitter
from rerail_controller.kubernetes.manifests import UID_LABEL, Object, Owner
from rerail_controller.spec import PLURAL

_CLAIMS = "persistentvolumeclaims"


@dataclass
class Applied:
    """What storing a submission has done, as it is reported to the user."""

    verb: str
    objects: list[Object]
    record: Record
    changes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


async def apply(cluster: Cluster, wish: Submission, me: Submitter) -> Applied:
    live = await cluster.job(wish.name) if wish.name in await cluster.job_names() else None
    last = await records.read(cluster, wish.name)
    recorded = [*last.earlier_runs, last.run] if last else []
    runs = [run for run in recorded if await _is_there(cluster, run)]
    applied = await (_change(cluster, wish, me, live, last) if live else _create(cluster, wish, me, last, runs))

    record = applied.record
    if _has_default_seed(record.spec, wish, last):
        del record.spec["seed"]
        if not live or wish.fresh:
            applied.warnings.append("this cluster's CRD is old, and gives each job the seed 0: upgrade it")
    if last and not live and last.run not in runs:
        applied.warnings.append(f"the earlier run has gone with its claim: it was {where(last.run)}")
    for run in runs + ([Record.of(live.item, {}).run] if live else []):
        if run != record.run and run not in record.earlier_runs:
            record.earlier_runs.append(run)
            if not last or run not in last.earlier_runs:
                applied.warnings.append(f"the earlier run stays in {where(run)}")
    if live and not wish.fresh and live.owner.spec.suspend:
        lift = f"""kubectl patch trainingjob {wish.name} --type=merge -p '{{"spec": {{"suspend": false}}}}'"""
        applied.warnings.append(f"the job stays suspended until you run: {lift}")
    await records.write(cluster, wish.name, record)
    return applied


def _has_default_seed(spec: Object, wish: Submission, last: Record | None) -> bool:
    """An older CRD wrote the seed 0 into each job that had none. A record holds a 0 only if the user has given it."""
    return spec.get("seed") == 0 and "seed" not in wish.spec and not (last and last.spec.get("seed") == 0)


def _require_own(wish: Submission, me: Submitter, submitter: Submitter | None, what: str) -> None:
    if not (wish.adopts or me.is_same(submitter)):
        origin = submitter or "somebody unknown, with kubectl or an earlier rerail"
        raise RerailError(
            f"{what} was submitted by {origin}, and you are {me}. Choose another --name for a job of your own, "
            f"or make this one yours, with its run and its settings, by --adopt {wish.name}"
        )


async def _is_there(cluster: Cluster, run: Object) -> bool:
    """Whether the run's claim still exists. A run in an object store is assumed to exist."""
    return "url" in run or bool(await cluster.api.find(cluster.path(_CLAIMS, run["claimName"])))


async def _change(cluster: Cluster, wish: Submission, me: Submitter, old: StoredJob, last: Record | None) -> Applied:
    name, before = wish.name, old.item["spec"]
    _require_own(wish, me, submitters.of(old.item), f"the job {name}")
    if old.status.phase == "Succeeded" and not wish.fresh:
        raise RerailError(
            f"the job {name} has succeeded: add --fresh, or choose another --name, for a new run; "
            f"or `kubectl delete trainingjob {name}` and submit again to go on from its checkpoints"
        )
    source = old.owner.spec.code
    old_code = (source and await cluster.api.find(cluster.path("configmaps", source.config_map))) or {}
    unseeded = {"seed": None} if wish.fresh and _has_default_seed(before, wish, last) else {}
    code, job = objects = wish.objects(before | unseeded, old_code)
    stored = await (_replace if wish.fresh else _edit)(cluster, old, code, me.marking(job))
    changes = [*submission.changes(before, stored["spec"]), *submission.changed_files(old_code, code)]
    if not me.is_same(submitters.of(old.item)):
        changes.append(f"submitter: {submitters.of(old.item) or 'unknown'} -> {me}")
    verb = "replaced" if wish.fresh else "updated" if changes or stored["spec"] != before else "nothing has changed in"
    return Applied(verb, objects, Record.of(stored, code), changes)


async def _create(
    cluster: Cluster, wish: Submission, me: Submitter, last: Record | None, runs: list[Object]
) -> Applied:
    """Creates the job. It takes the settings and the run of a deleted job of the same name, if there was one.

    `runs` are those of the record that are still there, the newest last.
    """
    if last and runs:
        _require_own(wish, me, last.submitter, f"the deleted job {wish.name}, which left a run in {where(runs[-1])},")
    if last and (wish.adopts or me.is_same(last.submitter)):
        objects = wish.objects_after(last, run_is_there=last.run in runs)
    else:
        last, objects = None, wish.objects()
    *claims, code, job = objects
    # A job that has no record may have left the claim that this one would make.
    own_claim = default_claim(wish.name)
    left = await cluster.api.find(cluster.path(_CLAIMS, own_claim)) if claims and not wish.fresh else None
    if left:
        _require_own(wish, me, submitters.of(left), f"the job that left the claim {own_claim}")

    await _try(cluster, job)
    for claim in claims:
        await cluster.api.create(cluster.path(_CLAIMS), me.marking(claim))
    record = Record.of(await _store(cluster, code, "POST", cluster.path(PLURAL), me.marking(job)), code)

    applied = Applied("submitted", objects, record)
    if last:
        applied.warnings.append(f"each option that is not given keeps the value that the deleted {wish.name} had")
    if not wish.fresh and (left or record.run in runs):
        applied.warnings.append(
            f"this job goes on with the run that an earlier {wish.name} left in {where(record.run)}. "
            "If that has finished, it trains nothing: --fresh starts a new run"
        )
    elif not (wish.fresh or claims):
        applied.warnings.append(
            f"the run directory is {where(record.run)}. If a job from kubectl has left a run there, this one resumes "
            "it: --fresh starts a new run"
        )
    return applied


async def _try(cluster: Cluster, job: Object) -> None:
    """Submits the job as a dry run, so that one that is rejected leaves nothing behind and replaces no job."""
    trial = job | {"metadata": job["metadata"] | {"name": "", "generateName": "trial-"}}
    answer = await cluster.api.call("POST", cluster.path(PLURAL), trial, dryRun="All")
    if job["spec"]["checkpoint"].get("fresh") and not answer["spec"]["checkpoint"].get("fresh"):
        raise RerailError("this cluster's rerail is too old for --fresh: upgrade it and its CRD, or use another --name")


async def _replace(cluster: Cluster, old: StoredJob, code: Object, job: Object) -> Object:
    """Deletes the old job and creates this one, because a job can never change its run directory."""
    job["metadata"] = job["metadata"] | {"labels": old.item["metadata"].get("labels", {})}  # as of its queue
    job["spec"].pop("suspend", None)
    await _try(cluster, job)
    # While the old job is there: a quota may refuse the code, and unchanged code must not be collected with that job.
    await cluster.put("configmaps", code | {"metadata": code["metadata"] | {"ownerReferences": None}})
    await cluster.api.delete(cluster.path(PLURAL, old.owner.name), old.owner.uid)
    return await _store(cluster, code, "POST", cluster.path(PLURAL), job)


async def _edit(cluster: Cluster, old: StoredJob, code: Object, job: Object) -> Object:
    """Patches the stored job. A failed job gets new pods even if nothing else has changed."""
    generation, url = old.item["metadata"]["generation"], cluster.path(PLURAL, old.owner.name)
    if old.status.phase == "Failed":
        annotations = job["spec"].setdefault("template", {}).setdefault("metadata", {}).setdefault("annotations", {})
        annotations["rerail.dev/retry"] = str(generation)
    edit: list[Object] = [
        {"op": "test", "path": "/metadata/uid", "value": old.owner.uid},
        {"op": "test", "path": "/metadata/generation", "value": generation},  # or it could undo another's edit
        {"op": "replace", "path": "/spec", "value": job["spec"]},
    ]
    if "annotations" not in old.item["metadata"]:
        edit.append({"op": "add", "path": "/metadata/annotations", "value": {}})
    for key, value in job["metadata"]["annotations"].items():
        edit.append({"op": "add", "path": f"/metadata/annotations/{key.replace('/', '~1')}", "value": value})
    await cluster.api.call("PATCH", url, edit, dryRun="All")
    earlier = await cluster.items("configmaps", f"{UID_LABEL}={old.owner.uid}")
    stored = await _store(cluster, code, "PATCH", url, edit)

    # The copy of the revision before stays for one more edit: the controller may be making pods of it just now.
    needed = {code["metadata"]["name"], old.owner.code_name, Owner.of(stored).code_name}
    for pod in await cluster.items("pods", f"{UID_LABEL}={old.owner.uid}"):
        needed |= {volume["configMap"]["name"] for volume in pod["spec"].get("volumes", []) if "configMap" in volume}
    for metadata in (copy["metadata"] for copy in earlier if copy["metadata"]["name"] not in needed):
        await cluster.api.delete(cluster.path("configmaps", metadata["name"]), metadata["uid"])
    return stored


async def _store(cluster: Cluster, code: Object, method: str, url: str, body: object) -> Object:
    """Stores the code and then the job, so that the controller finds the code. The job then becomes its owner."""
    await cluster.api.create(cluster.path("configmaps"), code)
    owner = Owner.of(stored := await cluster.api.call(method, url, body))
    await cluster.put("configmaps", code | {"metadata": owner.metadata(code["metadata"]["name"])})
    return stored
