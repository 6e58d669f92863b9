"""The pages whose snippets ask for several devices."""

import pytest

from tests.support.pages import PAGES, needs_devices, run_snippets


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(needs_devices, PAGES)), ids=lambda page: page.name)
def test_the_snippets_run(page, tmp_path):
    run_snippets(page, tmp_path)
