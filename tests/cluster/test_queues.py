"""Kueue and gang schedulers, on the real API server with stand-ins for them."""

from tests.cluster import stand_ins
from tests.cluster.kube import get
from tests.launching import wait_for

QUEUE = {"kueue.x-k8s.io/queue-name": "team"}
SPOT = {"key": "spot", "operator": "Exists"}


def test_a_queued_job_starts_when_admitted_leaves_when_evicted_and_reports_its_end(namespace):
    with stand_ins.installed(stand_ins.KUEUE_KINDS):
        kueue = stand_ins.Kueue(namespace)
        kueue.add("ResourceFlavor", "spot", spec={"nodeLabels": {"kubernetes.io/os": "linux"}, "tolerations": [SPOT]})
        kueue.add("ResourceFlavor", "plain")
        kueue.add("WorkloadPriorityClass", "urgent", value=7)
        resources = {"requests": {"cpu": "10m"}}
        template = {"spec": {"containers": [{"name": "trainer", "resources": resources}]}}
        template["spec"]["priorityClassName"] = "system-cluster-critical"  # every cluster has it
        job = namespace.start("queued", "--epochs=12", workers=2, template=template, labels=QUEUE)

        def waits(words):
            job.until(lambda status: status["phase"] == "Queued" and words in status["message"], words, 30)
            assert not job.pods()

        spec = kueue.workload()["spec"]
        (pods,) = spec["podSets"]
        assert (spec["queueName"], spec["priority"], pods["count"]) == ("team", 2_000_000_000, 2)
        assert pods["template"]["spec"]["containers"][0]["resources"] == resources
        kueue.refuse("insufficient quota for cpu")
        waits("insufficient quota for cpu")

        namespace.kubectl("label", "trainingjob/queued", "kueue.x-k8s.io/priority-class=urgent")
        wait_for(lambda: kueue.workload()["spec"]["priority"] == 7, "a Workload of that priority", 30)
        job.patch(suspend=True)
        wait_for(lambda: not kueue.workloads(), "the job to leave the queue", 30)
        job.patch(suspend=False)
        namespace.kubectl("scale", "trainingjob/queued", "--replicas=1")
        wait_for(lambda: kueue.workload()["spec"]["podSets"][0]["count"] == 1, "a smaller Workload", 30)
        uid, check = kueue.workload()["metadata"]["uid"], {"name": "nodes", "state": "Pending"}
        kueue.admit("spot", check)
        waits("admission checks nodes")
        updates = [{"name": pods["name"], "annotations": {"booking": "b7"}}]
        kueue.admit("spot", check | {"state": "Ready", "podSetUpdates": updates})
        session = job.training()
        assert kueue.conditions()["PodsReady"] == ("True", "Started")

        namespace.kubectl("delete", "pod", job.pod(0), "--force", "--grace-period=0")
        session = job.training(after=session)
        (pod,) = job.pods()
        assert pod["spec"]["nodeSelector"] == {"kubernetes.io/os": "linux"}
        assert (SPOT in pod["spec"]["tolerations"], pod["metadata"]["annotations"]["booking"]) == (True, "b7")
        assert (kueue.workload()["metadata"]["uid"], kueue.conditions()["Admitted"][0]) == (uid, "True")

        kueue.evict("Preempted", "to make room")
        wait_for(lambda: "admission" not in kueue.workload()["status"], "the quota to be given up", 60)
        assert all(manifest["status"]["phase"] != "Running" for manifest in job.pods())
        conditions = kueue.conditions()
        assert [conditions[kind][0] for kind in ("QuotaReserved", "Admitted", "PodsReady")] == ["False"] * 3
        assert conditions["Requeued"] == ("True", "Preempted")
        assert "accumulatedPastExecutionTimeSeconds" in kueue.workload()["status"]
        wait_for(lambda: not job.pods(), "the pod to go", 30)
        waits("to make room")
        assert job.status()["checkpoint"]["step"] == job.steps()[-1][1] < 600

        kueue.admit("plain")
        job.finish()
        assert "nodeSelector" not in job.pods()[0]["spec"]
        assert (job.redone()[1:], job.status()["restarts"]) == ([0], 1)
        assert job.redone()[0] < 2 * 20
        wait_for(lambda: kueue.conditions().get("Finished") == ("True", "Succeeded"), "the report of its end", 30)
        assert {"Queued", "Admitted"} <= dict(job.events()).keys()
        namespace.kubectl("delete", "trainingjob", "queued")


def test_a_job_whose_pod_kueue_takes_into_the_default_queue_joins_it_whole(namespace):
    with stand_ins.installed(stand_ins.KUEUE_KINDS):
        kueue = stand_ins.Kueue(namespace)
        gated = {"spec": {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}}
        job = namespace.start("unlabelled", template=gated, labels={"kueue.x-k8s.io/max-exec-time-seconds": "90"})
        kueue.take_into_default_queue(wait_for(job.pods, "a pod", 30)[0])
        spec = kueue.workload()["spec"]
        assert (spec["queueName"], spec["podSets"][0]["count"], spec["priority"]) == ("default", 2, 0)
        assert spec["maximumExecutionTimeSeconds"] == 90
        job.reach("Queued", seconds=30)
        namespace.kubectl("delete", "trainingjob", "unlabelled")


def test_another_scheduler_gets_the_pods_and_a_gang_scheduler_one_pod_group(namespace):
    def start(name, scheduler, **metadata):
        job = namespace.start(name, workers=3, template={"metadata": metadata, "spec": {"schedulerName": scheduler}})
        pods = wait_for(lambda: len(pods := job.pods()) == 3 and pods, "the pods", 30)
        assert {(pod["spec"]["schedulerName"], pod["spec"].get("nodeName")) for pod in pods} == {(scheduler, None)}
        assert job.status()["phase"] == "Pending"
        return job

    def groups(kind):
        return {
            group["metadata"]["name"]: group["spec"]
            for group in get("-n", namespace.name, f"podgroups.{kind}")["items"]
        }

    def joined(job, part, key):
        return {pod["metadata"][part].get(key) for pod in job.pods()}

    without = start("without", "volcano")
    wait_for(lambda: "NoPodGroup" in dict(without.events()), "the warning", 30)
    namespace.kubectl("delete", "trainingjob", "without")

    with stand_ins.installed(stand_ins.GANG_KINDS):
        label = "scheduling.x-k8s.io/pod-group"
        queue = {"annotations": {"scheduling.volcano.sh/queue-name": "team"}}
        with stand_ins.closed_volcano_queue(namespace):
            template = {"metadata": queue, "spec": {"schedulerName": "volcano"}}
            volcano = namespace.start("volcano", workers=3, template=template)
            volcano.until(lambda status: "Volcano queue to open" in status["message"], "the reason", 30)
        start("volcano", "volcano", **queue)  # the same job, which now gets its pods
        plugin = start("plugin", "scheduler-plugins-scheduler")
        assert joined(start("own", "scheduler-plugins-scheduler", labels={label: "mine"}), "labels", label) == {"mine"}

        (name,) = joined(volcano, "annotations", "scheduling.k8s.io/group-name")
        assert groups("scheduling.volcano.sh") == {name: {"minMember": 3, "queue": "team", "priorityClassName": ""}}
        (name,) = joined(plugin, "labels", label)
        assert groups("scheduling.x-k8s.io") == {name: {"minMember": 3}}
        plugin.patch(minWorkers=2)
        wait_for(lambda: groups("scheduling.x-k8s.io") == {name: {"minMember": 2}}, "a smaller gang", 30)
