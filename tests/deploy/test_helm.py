"""Renders the chart with Helm, and runs the pods' commands in stand-in containers."""

import base64
import json
import subprocess

import httpx
import pytest
import yaml

from tests.deploy.containers import (
    API_KEY,
    AUTHORIZED,
    Network,
    answers,
    assert_serves,
    ran_isolated,
    roles,
    tool,
)
from tests.support.cluster import ROOT

pytestmark = pytest.mark.deploy

CHART = ROOT / "deploy/helm/p2pkv"
MONITORING = ROOT / "deploy/monitoring"
DAEMONS = ("proxy", "prefill", "decode")


def render(*flags, **values):
    """The objects of a release named llm, by kind and name."""
    command = [tool("helm"), "template", "llm", CHART, "--values", "-", *flags]
    result = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    if result.returncode:
        raise ValueError(result.stderr)
    return {
        (each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(result.stdout) if each
    }


def workload(objects, role):
    return objects["StatefulSet" if role == "proxy" else "Deployment", f"llm-p2pkv-{role}"]["spec"]


def pod(objects, role):
    return workload(objects, role)["template"]["spec"]


def container(objects, role):
    (only,) = pod(objects, role)["containers"]
    return only


def secrets(objects, role):
    references = (each.get("valueFrom", {}).get("secretKeyRef") for each in container(objects, role)["env"])
    return {each["key"]: each["name"] for each in references if each}


def start_pod(network, objects, role, ordinal, cache):
    environment = {"HOME": str(cache)}
    for variable in container(objects, role)["env"]:
        match variable:
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                value = network.next_address
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                value = base64.b64decode(objects["Secret", name]["data"][key]).decode()
            case _:
                value = variable["value"]
        environment[variable["name"]] = value
    arguments = container(objects, role)["args"]
    for name, value in environment.items():
        arguments = [argument.replace(f"$({name})", value) for argument in arguments]

    name = f"llm-p2pkv-{role}-{ordinal}"
    alias = None
    service_name = workload(objects, role).get("serviceName")
    if service_name:  # a StatefulSet's pod gets a DNS name under its headless service
        service = objects["Service", service_name]["spec"]
        assert service["clusterIP"] == "None"
        assert service["publishNotReadyAddresses"]
        alias = f"{name}.{service_name}"
    return network.start(name, alias, ["p2pkv", *arguments], environment)


def assert_pulls_and_resets(url, objects):
    """Only the decode pod has an answer's KV, so the second turn needs a link from it to the prefill pod."""

    def complete(prompt):
        body = {"prompt": prompt, "max_tokens": 30, "ignore_eos": True, "return_token_ids": True}
        return httpx.post(f"{url}/v1/completions", json=body, headers=AUTHORIZED, timeout=60).json()

    def num_cached_tokens(prompt):
        return complete(prompt)["usage"]["prompt_tokens_details"]["cached_tokens"]

    history = [9] * 8 + complete([9] * 8)["choices"][0]["token_ids"]
    assert num_cached_tokens(history) == 32
    cluster_key = base64.b64decode(objects["Secret", "llm-p2pkv"]["data"]["P2PKV_CLUSTER_KEY"]).decode()
    for headers, status in (AUTHORIZED, 401), ({"Authorization": f"Bearer {cluster_key}"}, 200):
        assert httpx.post(f"{url}/reset_prefix_cache", headers=headers, timeout=60).status_code == status
    assert num_cached_tokens(history) == 0


def test_a_release_serves_through_a_replaced_proxy_and_stops(request, tmp_path):
    if ran_isolated(request):
        return
    tiny = request.getfixturevalue("tiny")
    objects = render(
        model=str(tiny),
        device="cpu",
        apiKey={"value": API_KEY},
        workers={"flags": {"num-blocks": 64, "kv-offloading-size": 0.01}},
        decode={"tensorParallelSize": 2},
    )

    def url(started, role, port="http"):
        ports = {each["name"]: each["containerPort"] for each in container(objects, role)["ports"]}
        return f"http://{started.address}:{ports[port]}"

    def passes(started, role, probe):
        get = container(objects, role)[f"{probe}Probe"]["httpGet"]
        return answers(url(started, role, get["port"]) + get["path"])

    def wait_for_probes(started, role, probes=("startup", "liveness", "readiness")):
        started.wait_until(lambda: all(passes(started, role, probe) for probe in probes), f"{probes}")

    def stop(started, role):
        started.stop(pod(objects, role)["terminationGracePeriodSeconds"])

    with Network(tmp_path) as network:
        # Neither proxy's name resolves yet.
        workers = {role: start_pod(network, objects, role, 0, tmp_path) for role in ("prefill", "decode")}
        for role, worker in workers.items():
            worker.wait_until(lambda worker=worker: "waiting for the proxy" in worker.log, "the load")
            assert passes(worker, role, "liveness")
            assert not passes(worker, role, "readiness")

        proxies = [start_pod(network, objects, "proxy", ordinal, tmp_path) for ordinal in range(2)]
        for role, worker in workers.items():
            wait_for_probes(worker, role)
        for proxy in proxies:
            wait_for_probes(proxy, "proxy")
            assert_serves(url(proxy, "proxy"), tiny)
        assert_pulls_and_resets(url(proxies[0], "proxy"), objects)
        assert "decode" in proxies[0].run("p2pkv", "status").stdout

        # The same name comes back at another address.
        stop(proxies[1], "proxy")
        proxies[1] = start_pod(network, objects, "proxy", 1, tmp_path)
        wait_for_probes(proxies[1], "proxy")
        # In the role fallback, it is ready as soon as one of the workers has come back.
        proxies[1].wait_until(
            lambda: roles(url(proxies[1], "proxy")) == ["decode", "prefill"], "both workers"
        )
        assert_serves(url(proxies[1], "proxy"), tiny)

        for role, worker in workers.items():
            stop(worker, role)
        for proxy in proxies:
            proxy.wait_until(lambda proxy=proxy: not passes(proxy, "proxy", "readiness"), "the lost path")
            assert passes(proxy, "proxy", "startup")
            assert passes(proxy, "proxy", "liveness")
            stop(proxy, "proxy")


def test_the_chart_passes_lint():
    result = subprocess.run([tool("helm"), "lint", "--strict", CHART], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_services_and_budgets_select_their_own_role():
    objects = render()
    labels = {role: workload(objects, role)["template"]["metadata"]["labels"] for role in DAEMONS}

    def selected(selector):
        return [role for role in DAEMONS if selector.items() <= labels[role].items()]

    for name in "llm-p2pkv", "llm-p2pkv-control":
        assert selected(objects["Service", name]["spec"]["selector"]) == ["proxy"]
    for role in DAEMONS:
        budget = objects["PodDisruptionBudget", f"llm-p2pkv-{role}"]["spec"]
        assert selected(budget["selector"]["matchLabels"]) == [role]
        assert pod(objects, role)["enableServiceLinks"] is False


def test_a_worker_requests_a_gpu_for_each_rank():
    objects = render(workers={"resources": {"limits": {"memory": "9Gi"}}}, decode={"tensorParallelSize": 4})
    limits = [container(objects, role)["resources"].get("limits") for role in DAEMONS]
    assert limits == [None, {"memory": "9Gi", "nvidia.com/gpu": 1}, {"memory": "9Gi", "nvidia.com/gpu": 4}]
    assert "limits" not in container(render(device="cpu"), "decode")["resources"]


def test_an_update_keeps_a_worker_of_each_role():
    objects = render(decode={"replicas": 2})
    assert workload(objects, "prefill")["strategy"]["rollingUpdate"] == {"maxSurge": 1, "maxUnavailable": 0}
    assert workload(objects, "decode")["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}


def test_the_grace_period_follows_the_drain():
    objects = render(drainSeconds=300)
    for role in DAEMONS:
        assert "--drain-timeout=300" in container(objects, role)["args"]
        assert pod(objects, role)["terminationGracePeriodSeconds"] == 315


def test_a_role_overrides_what_workers_share():
    objects = render(
        flags={"revision": "v2"},
        workers={"flags": {"kv-streaming": True, "num-blocks": 2_000_000}, "unlimitedMemlock": True},
        decode={"flags": {"kv-streaming": False}, "unlimitedMemlock": False, "pod": {"hostIPC": True}},
    )
    proxy, prefill, decode = (container(objects, role) for role in DAEMONS)
    assert proxy["args"][-2:] == ["--drain-timeout=60", "--revision=v2"]
    assert prefill["args"][-3:] == ["--kv-streaming", "--num-blocks=2000000", "--revision=v2"]
    assert decode["args"][-3:] == ["--no-kv-streaming", "--num-blocks=2000000", "--revision=v2"]
    assert prefill["command"][0] == "prlimit"
    assert "command" not in decode
    mounts = [[mount["mountPath"] for mount in each["volumeMounts"]] for each in (prefill, decode)]
    assert mounts == [["/cache", "/tmp", "/dev/shm"], ["/cache", "/tmp"]]


def test_existing_secrets_replace_the_charts_own():
    objects = render(**{name: {"existingSecret": "ours"} for name in ("clusterKey", "apiKey", "hfToken")})
    assert ("Secret", "llm-p2pkv") not in objects
    assert secrets(objects, "decode") == {"P2PKV_CLUSTER_KEY": "ours", "HF_TOKEN": "ours"}
    assert secrets(objects, "proxy") == secrets(objects, "decode") | {"P2PKV_API_KEY": "ours"}


def test_monitoring_takes_the_alerts_and_the_dashboard_unchanged():
    alerts = MONITORING / "alerts.yaml"
    dashboard = MONITORING / "dashboard.json"
    files = f"monitoring.alerts={alerts},monitoring.dashboard={dashboard}"
    objects = render("--set-file", files, monitoring={"podMonitor": True})
    assert objects["PrometheusRule", "llm-p2pkv"]["spec"] == yaml.safe_load(alerts.read_text())
    assert objects["ConfigMap", "llm-p2pkv-dashboard"]["data"]["p2pkv.json"] == dashboard.read_text()
    (endpoint,) = objects["PodMonitor", "llm-p2pkv"]["spec"]["podMetricsEndpoints"]
    for role in DAEMONS:
        assert endpoint["port"] in [port["name"] for port in container(objects, role)["ports"]]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"modle": "x"}, "modle"),
        ({"decode": {"replica": 2}}, "replica"),
        ({"decode": {"replicas": 0}}, "replicas"),
        ({"workers": {"replicas": 2}}, "replicas"),
        ({"proxy": {"tensorParallelSize": 2}}, "tensorParallelSize"),
        ({"prefill": {"pod": {"nodeSelecter": {}}}}, "nodeSelecter"),
        ({"workers": {"flags": {"metrics-port": 1}}}, "metrics-port"),
        ({"workers": {"env": {"P2PKV_DEVICE": "cpu"}}}, "P2PKV_DEVICE"),
        ({"workers": {"resources": {"limits": {"nvidia.com/gpu": 2}}}}, "tensorParallelSize"),
        ({"apiKey": {"value": "a", "existingSecret": "b"}}, "both"),
    ],
)
def test_values_that_would_be_ignored_are_refused(values, named):
    with pytest.raises(ValueError, match=named):
        render(**values)


TARGETS = {"flags": {"target-ttft-ms": 500}}


def test_the_autoscaler_owns_the_number_of_one_set_of_workers():
    objects = render(autoscaling={"enabled": True, "maxWorkers": 12}, proxy=TARGETS)
    autoscaler = objects["HorizontalPodAutoscaler", "llm-p2pkv-colocated"]["spec"]
    assert (autoscaler["minReplicas"], autoscaler["maxReplicas"]) == (2, 12)
    assert [name for kind, name in objects if kind == "Deployment"] == [autoscaler["scaleTargetRef"]["name"]]
    assert "replicas" not in workload(objects, "colocated")  # or each upgrade would reset the number
    assert container(objects, "colocated")["args"][0] == "colocated"
    assert ("PodDisruptionBudget", "llm-p2pkv-colocated") in objects
    assert not any(kind == "HorizontalPodAutoscaler" for kind, _ in render())


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({}, "needs proxy.flags.target-ttft-ms"),
        ({"proxy": TARGETS, "decode": {"replicas": 3}}, "in place of prefill and decode"),
        ({"proxy": TARGETS, "autoscaling": {"enabled": True, "minWorkers": 9}}, "exceeds"),
    ],
)
def test_autoscaling_refuses_values_that_it_would_ignore(values, cause):
    with pytest.raises(ValueError, match=cause):
        render(**{"autoscaling": {"enabled": True}} | values)
