import collections

import hypothesis
import pytest

from tests import harness


def pytest_addoption(parser):
    # Elsewhere than on torch, each shape costs a compilation.
    on_torch = harness.BACKEND == "torch"
    parser.addoption(
        "--examples",
        type=int,
        default=10 if on_torch else 3,
        help="cases that each property test draws",
    )
    parser.addoption(
        "--cases",
        type=int,
        default=(1000 if on_torch else 3) if harness.ON_KERNELS else (2 if on_torch else 1),
        help="the most shared cases of each op that a test of hard input takes",
    )
    parser.addoption(
        "--lengths",
        type=int,
        nargs=2,
        default=(0, 2**63),
        help="the least and the most that the longest axis of those cases may be",
    )
    parser.addoption(
        "--steps",
        type=int,
        default=10_000 if harness.ON_KERNELS else 0,
        help="steps of each op over which memory must not grow",
    )


def pytest_report_header():
    return f"backend: {harness.BACKEND}, path: {'kernels' if harness.ON_KERNELS else 'fallback'}"


def pytest_configure(config):
    hypothesis.settings.register_profile(
        "seeded",
        max_examples=config.getoption("examples"),
        derandomize=config.getoption("hypothesis_seed", None) is None,
        phases=[hypothesis.Phase.generate],
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("seeded")
    config.addinivalue_line("markers", "gpu: needs a GPU and KERASOPS_KERNELS=require")
    config.addinivalue_line("markers", "backend(*names): runs only on these Keras backends")
    config.addinivalue_line("markers", "toolchain: compiles, and is the same on every backend")
    config.addinivalue_line("markers", "touches_keras: also runs on the oldest supported releases")


def pytest_collection_modifyitems(config, items):
    def applies(item):
        return all(harness.BACKEND in mark.args for mark in item.iter_markers("backend"))

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)
    for item in items:
        if item.get_closest_marker("gpu") and not harness.ON_KERNELS:
            item.add_marker(pytest.mark.skip(reason="needs a GPU and KERASOPS_KERNELS=require"))


@pytest.fixture(autouse=True)
def tally(request):
    yield
    request.node.user_properties.append(("tally", dict(harness.tally)))
    harness.tally.clear()


def pytest_terminal_summary(terminalreporter):
    sums = collections.Counter()
    for report in terminalreporter.getreports(""):  # Those of set-up and tear-down.
        sums.update(dict(report.user_properties).get("tally", {}))
    for what, count in sorted(sums.items()):
        terminalreporter.write_line(f"passed: {count} {what}")
