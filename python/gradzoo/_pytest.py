"""The fixture `gradzoo_watch`, and the marker `gradzoo` that gives it the arguments of `gradzoo.watch`."""

from collections.abc import Iterator

import pytest

from ._watch import Watch, watch


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gradzoo(expect, exempt, patience): the options of the fixture gradzoo_watch")


@pytest.fixture
def gradzoo_watch(request: pytest.FixtureRequest) -> Iterator[Watch]:
    """Watches all that the test trains. End the test with `gradzoo_watch.assert_passed()`."""
    marker = request.node.get_closest_marker("gradzoo")
    with watch(*marker.args, **marker.kwargs) if marker else watch() as run:
        yield run
