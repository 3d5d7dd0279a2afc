"""Renders the files with Compose, and runs the resulting commands in stand-in containers."""

import json
import re
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import yaml

from tests.deploy.containers import (
    API_KEY,
    AUTHORIZED,
    IMAGE,
    Network,
    answers,
    assert_serves,
    ran_isolated,
    roles,
    tool,
)
from tests.support.cluster import ROOT

pytestmark = pytest.mark.deploy

CPU = ["compose.yaml"]
GPU = ["compose.yaml", "compose.gpu.yaml"]


def render(folder, files, **settings):
    """The services of a copy of deploy/, whose .env has these settings."""
    deploy = shutil.copytree(ROOT / "deploy", folder / "deploy")
    settings = {"COMPOSE_FILE": ":".join(files), "P2PKV_CLUSTER_KEY": "a key for the cluster"} | settings
    (deploy / ".env").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    command = [tool("docker-compose"), "config", "--format", "json"]
    result = subprocess.run(command, cwd=deploy, env=IMAGE, capture_output=True, text=True)
    if result.returncode:
        raise ValueError(result.stderr)
    return json.loads(result.stdout.replace("$$", "$"))["services"]


def seconds(duration):
    return sum(int(count) * {"m": 60, "s": 1}[unit] for count, unit in re.findall(r"(\d+)(\D)", duration))


def on_host(service, path):
    """The host's file that the service's container sees at this path."""
    for volume in service["volumes"]:
        if Path(path).is_relative_to(volume["target"]):
            return Path(volume["source"], Path(path).relative_to(volume["target"]))
    raise AssertionError(f"{path} is not mounted")


def start_daemon(network, services, name, replica, cache):
    service = services[name]
    environment = {
        variable: str(cache) if value == "/cache" else value
        for variable, value in ({"HOME": "/cache"} | service["environment"]).items()
        if value is not None
    }
    command = (service.get("entrypoint") or ["p2pkv"]) + service["command"]
    return network.start(f"{name}-{replica}", name, command, environment)


def start_prometheus(network, service, folder):
    flags = dict(flag.split("=") for flag in service["command"])
    flags |= {"--config.file": on_host(service, flags["--config.file"]), "--storage.tsdb.path": folder}
    command = [tool("prometheus"), *(f"{flag}={value}" for flag, value in flags.items())]
    return network.start("prometheus-0", "prometheus", command, {})


def test_a_monitored_1p2d_deployment_serves_and_stops(request, tmp_path):
    if ran_isolated(request):
        return
    tiny = request.getfixturevalue("tiny")
    pools = {"P2PKV_NUM_BLOCKS": 64, "P2PKV_KV_OFFLOADING_SIZE": 0.01}
    services = render(tmp_path, CPU, P2PKV_MODEL=tiny, P2PKV_API_KEY=API_KEY, DECODE=2, **pools)
    with Network(tmp_path) as network:
        daemons = {
            start_daemon(network, services, name, replica, tmp_path): services[name]
            for name in ("prefill", "decode", "proxy")
            for replica in range(services[name].get("scale", 1))
        }
        prometheus = start_prometheus(network, services["prometheus"], tmp_path / "series")
        *_, proxy = daemons

        def healthy(daemon):
            return daemon.run("sh", "-c", daemons[daemon]["healthcheck"]["test"][1]).returncode == 0

        assert not any(map(healthy, daemons))
        for daemon in daemons:
            daemon.wait_until(lambda daemon=daemon: healthy(daemon), "the health check")
        url = f"http://proxy:{services['proxy']['ports'][0]['target']}"
        assert roles(url) == ["decode", "decode", "prefill"]
        assert_serves(url, tiny)
        assert "0/64" in proxy.run("p2pkv", "status").stdout
        workers = httpx.get(f"{url}/status", headers=AUTHORIZED).json()["workers"]
        assert all(worker["host_blocks_total"] for worker in workers)

        provisioned = on_host(services["grafana"], "/etc/grafana/provisioning/datasources/p2pkv.yaml")
        source = yaml.safe_load(provisioned.read_text())["datasources"][0]["url"]

        def scraped():
            query = {"query": 'up{job=~".*p2pkv.*"} == 1'}
            result = httpx.get(f"{source}/api/v1/query", params=query).json()["data"]["result"]
            return sorted(re.split("[/:]", each["metric"]["instance"])[0] for each in result)

        prometheus.wait_until(lambda: answers(f"{source}/-/ready"), "the start")
        prometheus.wait_until(lambda: scraped() == ["decode", "decode", "prefill", "proxy"], "the targets")
        assert httpx.get(f"{source}/api/v1/rules").json()["data"]["groups"]

        for daemon, service in daemons.items():
            daemon.stop(seconds(service["stop_grace_period"]))


def test_each_replica_takes_a_gpu_of_its_roles_list(tmp_path):
    services = render(tmp_path, GPU, PREFILL_GPUS="2", DECODE_GPUS="2,5")
    (tmp_path / "p2pkv").write_text('#!/bin/sh\necho "$@"; exec cat\n')
    (tmp_path / "p2pkv").chmod(0o755)

    with ExitStack() as running:

        def start(role):
            service = services[role]
            environment = {"GPUS": service["environment"]["GPUS"], "HOME": tmp_path}
            process = subprocess.Popen(
                service["entrypoint"] + service["command"],
                env=environment | {"PATH": f"{tmp_path}:{IMAGE['PATH']}"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            return running.enter_context(process), process.stdout.readline()

        _, prefill_arguments = start("prefill")
        first, first_arguments = start("decode")
        _, second_arguments = start("decode")
        surplus, message = start("decode")
        devices = [line.split()[-1] for line in (prefill_arguments, first_arguments, second_arguments)]
        assert devices == ["cuda:2", "cuda:2", "cuda:5"]
        assert surplus.wait() == 1
        assert "more decode workers than GPUs" in message

        first.kill()
        first.wait()
        _, replacement_arguments = start("decode")
        assert re.fullmatch(r"decode --advertise-host .* --device cuda:2\n", replacement_arguments)


def test_gpu_workers_run_the_image_that_is_built(tmp_path):
    services = render(tmp_path, GPU)
    assert f" AS {services['proxy']['build']['target']}\n" in (ROOT / "Dockerfile").read_text()
    for worker in services["prefill"], services["decode"]:
        assert worker["image"] == services["proxy"]["image"] == "p2pkv:cuda"
        assert worker["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


@pytest.mark.parametrize("files", [CPU, GPU], ids=["cpu", "gpu"])
def test_only_loopback_is_published(tmp_path, files):
    services = render(tmp_path, files).values()
    assert [port["host_ip"] for each in services for port in each.get("ports", [])] == ["127.0.0.1"] * 3
    assert not any("network_mode" in each for each in services)


def test_the_grace_period_follows_the_drain(tmp_path):
    services = render(tmp_path, CPU, P2PKV_DRAIN_TIMEOUT=300)
    for name in "proxy", "prefill", "decode":
        assert services[name]["environment"]["P2PKV_DRAIN_TIMEOUT"] == "300"
        assert seconds(services[name]["stop_grace_period"]) == 315


def test_a_missing_cluster_key_says_how_to_make_one(tmp_path):
    with pytest.raises(ValueError, match="openssl rand"):
        render(tmp_path, CPU, P2PKV_CLUSTER_KEY="")


def test_grafana_is_given_the_dashboard(tmp_path):
    grafana = render(tmp_path, CPU)["grafana"]
    providers = yaml.safe_load(
        on_host(grafana, "/etc/grafana/provisioning/dashboards/p2pkv.yaml").read_text()
    )
    home = on_host(grafana, grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert list(on_host(grafana, providers["providers"][0]["options"]["path"]).glob("*.json")) == [home]
