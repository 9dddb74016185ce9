import pytest

from tests.models import oracle


@pytest.fixture(params=["gpt2", "llama"])
def family(request):
    return request.param


@pytest.fixture
def theirs(family, tmp_path):
    """A tiny model of transformers, also saved in `tmp_path`."""
    model = oracle.tiny(family)
    model.save_pretrained(tmp_path)
    return model
