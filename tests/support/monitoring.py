"""The queries of the dashboard and the alerts."""

import json

import yaml

from tests.support.cluster import ROOT

FOLDER = ROOT / "deploy/monitoring"


def dashboard_queries():
    """Every panel's PromQL, with Grafana's variables filled in."""
    panels = json.loads((FOLDER / "dashboard.json").read_bytes())["panels"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", [])]
    return [query.replace("$job", ".*").replace("$__rate_interval", "1m") for query in queries]


def alerts():
    """Each alert's PromQL, by the alert's name."""
    (group,) = yaml.safe_load((FOLDER / "alerts.yaml").read_bytes())["groups"]
    return {rule["alert"]: rule["expr"] for rule in group["rules"]}
