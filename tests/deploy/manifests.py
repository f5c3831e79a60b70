"""The chart, rendered by Helm, and the examples."""

import yaml

from harness import ROOT, require, run

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "chart"
NAMESPACE = "training"


def helm(*arguments):
    return run(require("helm"), *arguments, env={"KUBECONFIG": "/dev/null"})


def template(*settings):
    flags = [f"--set={setting}" for setting in settings]
    return helm("template", "stepwell", CHART, f"--namespace={NAMESPACE}", *flags)


def render(*settings):
    """Return every object of the chart, by its kind and name."""
    result = template(*settings)
    assert result.returncode == 0, result.stderr
    objects = filter(None, yaml.safe_load_all(result.stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def example(name):
    return yaml.safe_load((DEPLOY / "examples" / f"{name}.yaml").read_text())
