import pytest

from idmx_milter.config.load import load_config
from idmx_milter.runtime.errors import OperatorError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "config.toml"


@pytest.fixture
def load(path):
    def load(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return load


@pytest.fixture
def refusal(load, path):
    """The one line that a bad file earns, without the file's name, which must open it."""

    def refusal(content):
        with pytest.raises(OperatorError) as error:
            load(content)
        message = str(error.value)
        assert message.startswith(f"{path}: ") and message.isprintable()
        return message.removeprefix(f"{path}: ")

    return refusal
