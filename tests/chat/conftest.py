import pytest
from support.chat_styles import STYLES, save_style

import unembed
from unembed.settings.runtime import Runtime


@pytest.fixture(scope="session")
def styled(tmp_path_factory):
    """A random model for each style of template in `support.chat_styles`."""
    runtime = Runtime(backend="torch")
    return {style: unembed.Model(save_style(tmp_path_factory.mktemp("style"), style), runtime) for style in STYLES}
